version: 1
name: h800
description: 8 H800 on NVSwitch at 200 GB/s, 8 x 400 Gb/s InfiniBand
like: dgx-h100
device:
  name: h800
  memory: 80GB
  memory_bandwidth: 3.35TB/s
  tflops:
    bfloat16: 989
    float16: 989
    float32: 67
    tfloat32: 494.5
    float8_e4m3fn: 1979
    float8_e5m2: 1979
  sources:
    all: Taken to be the H100's, whose chip it has. stas00/ml-engineering at 744d01e, compute/accelerator/README.md
    float32: stas00/ml-engineering at 0074473, compute/accelerator/README.md
    tfloat32 and float8: stas00/ml-engineering at 0074473, compute/accelerator/README.md
node:
  devices: 8
  wiring: switch
  links: 8
  link_bandwidth: 25GB/s
  latency: 0.3us
  switch_reduces: true
  sources:
    wiring and links: 400 GB/s counting both directions, as secondary sources quote NVIDIA
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
network:
  fabric: infiniband
  nics: 8
  nic_bandwidth: 400Gb/s
  pcie_bandwidth: 63GB/s
  latency: 1.35us
  uplink_latency: 0.4us
  nodes_per_leaf: 32
  rail_optimised: true
  sources:
    nics: Assumed, as on a DGX H100
    pcie_bandwidth: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
