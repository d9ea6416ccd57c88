"""MLCommons' Chakra execution traces, which ASTRA-sim plays: a file of nodes for each rank."""
