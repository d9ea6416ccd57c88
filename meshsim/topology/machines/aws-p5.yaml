version: 1
name: aws-p5
description: 8 H100 on NVSwitch, 32 x 100 Gb/s EFA
like: dgx-h100
device:
  name: h100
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
    all: stas00/ml-engineering at 744d01e, compute/accelerator/README.md
    float32: stas00/ml-engineering at 0074473, compute/accelerator/README.md
    tfloat32 and float8: stas00/ml-engineering at 0074473, compute/accelerator/README.md
node:
  devices: 8
  wiring: switch
  links: 18
  link_bandwidth: 25GB/s
  latency: 0.3us
  switch_reduces: true
  sources:
    wiring and links: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
network:
  fabric: efa
  nics: 32
  nic_bandwidth: 100Gb/s
  pcie_bandwidth: 15.75GB/s
  latency: 1.35us
  uplink_latency: 0.4us
  nodes_per_leaf: 32
  rail_optimised: false
  sources:
    nics: stas00/ml-engineering at 744d01e, network/README.md
    pcie_bandwidth: A quarter of a GPU's PCIe 5.0 x16 for each of its four NICs
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
