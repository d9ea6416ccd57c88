version: 1
name: aws-p4d
description: 8 A100 on NVSwitch, 4 x 100 Gb/s EFA
like: dgx-a100
device:
  name: a100-40gb
  memory: 40GB
  memory_bandwidth: 1.555TB/s
  tflops:
    bfloat16: 312
    float16: 312
    float32: 19.5
    tfloat32: 156
  sources:
    all: stas00/ml-engineering at 744d01e, compute/accelerator/README.md. The 40 GB part's memory bandwidth is unconfirmed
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
  fabric: efa
  nics: 4
  nic_bandwidth: 100Gb/s
  pcie_bandwidth: 15.75GB/s
  latency: 1.35us
  uplink_latency: 0.4us
  nodes_per_leaf: 32
  rail_optimised: false
  sources:
    nics: stas00/ml-engineering at 744d01e, network/README.md
    pcie_bandwidth: Unconfirmed, taken to be PCIe 3.0 x16
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
