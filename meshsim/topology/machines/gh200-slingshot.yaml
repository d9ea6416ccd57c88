version: 1
name: gh200-slingshot
description: 4 GH200 in a full mesh, 4 x 200 Gb/s Slingshot
device:
  name: gh200
  memory: 96GB
  memory_bandwidth: 4TB/s
  tflops:
    bfloat16: 989
    float16: 989
    float32: 67
    tfloat32: 494.5
    float8_e4m3fn: 1979
    float8_e5m2: 1979
  sources:
    all: Unconfirmed, as at CSCS Alps. FLOP/s are the H100's
    float32: As the H100 in stas00/ml-engineering at 0074473, compute/accelerator/README.md
    tfloat32 and float8: As the H100 in stas00/ml-engineering at 0074473, compute/accelerator/README.md
node:
  devices: 4
  wiring: mesh
  links: 6
  link_bandwidth: 25GB/s
  latency: 0.6us
  sources:
    wiring and links: Unconfirmed, as at CSCS Alps
    latency: No vendor figure is known. The LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
network:
  fabric: slingshot
  nics: 4
  nic_bandwidth: 200Gb/s
  pcie_bandwidth: 31GB/s
  latency: 1.35us
  uplink_latency: 0.4us
  nodes_per_leaf: 32
  rail_optimised: false
  sources:
    nics: Unconfirmed, as at CSCS Alps, whose dragonfly is modelled as leaves and spines
    pcie_bandwidth: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
