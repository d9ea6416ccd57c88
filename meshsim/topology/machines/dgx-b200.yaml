version: 1
name: dgx-b200
description: 8 B200 on NVSwitch, 8 x 400 Gb/s InfiniBand
device:
  name: b200
  memory: 180GB
  memory_bandwidth: 8TB/s
  tflops:
    bfloat16: 2250
    float16: 2250
    float32: 75
    tfloat32: 1125
    float8_e4m3fn: 4500
    float8_e5m2: 4500
    float4_e2m1fn: 9000
  sources:
    all: stas00/ml-engineering at 744d01e, compute/accelerator/README.md
    float32: The specification tables of hmc-tech.com
    tfloat32, float8 and float4: stas00/ml-engineering at 0074473, compute/accelerator/README.md
node:
  devices: 8
  wiring: switch
  links: 18
  link_bandwidth: 50GB/s
  latency: 0.3us
  switch_reduces: true
  sources:
    wiring and links: stas00/ml-engineering at 744d01e, network/README.md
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
    nics: Unconfirmed, taken to be as on the DGX H100
    pcie_bandwidth: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
