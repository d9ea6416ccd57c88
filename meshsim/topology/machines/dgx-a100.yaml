version: 1
name: dgx-a100
description: 8 A100 on NVSwitch, 8 x 200 Gb/s InfiniBand
device:
  name: a100
  memory: 80GB
  memory_bandwidth: 2.039TB/s
  tflops:
    bfloat16: 312
    float16: 312
    float32: 19.5
    tfloat32: 156
  sources:
    all: stas00/ml-engineering at 744d01e, compute/accelerator/README.md
    float32: stas00/ml-engineering at 0074473, compute/accelerator/README.md
    tfloat32: stas00/ml-engineering at 0074473, compute/accelerator/README.md
node:
  devices: 8
  wiring: switch
  links: 12
  link_bandwidth: 25GB/s
  latency: 0.3us
  sources:
    wiring and links: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
network:
  fabric: infiniband
  nics: 8
  nic_bandwidth: 200Gb/s
  pcie_bandwidth: 31GB/s
  latency: 1.35us
  uplink_latency: 0.4us
  nodes_per_leaf: 32
  rail_optimised: true
  sources:
    nics: NVIDIA/deepops, docs
    pcie_bandwidth: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
