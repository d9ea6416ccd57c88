version: 1
name: dgx-1
description: 8 V100 in a hybrid cube mesh, 4 x 100 Gb/s InfiniBand
device:
  name: v100
  memory: 32GB
  memory_bandwidth: 0.9TB/s
  tflops:
    float16: 125
    float32: 15.7
  sources:
    all: Notes on NVIDIA's V100 whitepaper, gist.github.com/wolfram77/a42aeb021a2fec7b7e85ceb71b398772
    float32: Unconfirmed. It is an eighth of the tensor cores' rate, as in the V100 launch table at xenon.com.au
node:
  devices: 8
  wiring: # the hybrid cube mesh, with a pair listed once for each of its links
    [[0, 1], [0, 2], [0, 3], [0, 3], [0, 4], [0, 4], [1, 2], [1, 2], [1, 3], [1, 5], [1, 5], [2, 3],
     [2, 3], [2, 6], [3, 7], [4, 5], [4, 6], [4, 7], [4, 7], [5, 6], [5, 6], [5, 7], [6, 7], [6, 7]]
  links: 1
  link_bandwidth: 25GB/s
  latency: 0.6us
  sources:
    wiring and links: microsoft/msccl-tools at 030a750, tests/test_topologies.py; stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. The LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
network:
  fabric: infiniband
  nics: 4
  nic_bandwidth: 100Gb/s
  pcie_bandwidth: 15.75GB/s
  latency: 1.35us
  uplink_latency: 0.4us
  nodes_per_leaf: 32
  rail_optimised: true
  sources:
    nics: An NCCL maintainer in NVIDIA/nccl-tests issue 29
    pcie_bandwidth: PCIe 3.0 x16, 16 lanes of 8 GT/s coded 128 in 130
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
