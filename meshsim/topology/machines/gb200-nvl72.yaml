version: 1
name: gb200-nvl72
description: Trays of 4 GB200, 18 to an NVLink rack, 4 x 400 Gb/s InfiniBand a tray
like: dgx-b200
device:
  name: gb200
  memory: 186GB
  memory_bandwidth: 8TB/s
  tflops:
    bfloat16: 2500
    float16: 2500
    float32: 80
    tfloat32: 1250
    float8_e4m3fn: 5000
    float8_e5m2: 5000
    float4_e2m1fn: 10000
  sources:
    all: stas00/ml-engineering at 744d01e, compute/accelerator/README.md
    float32: The specification tables of hmc-tech.com
    tfloat32, float8 and float4: stas00/ml-engineering at 0074473, compute/accelerator/README.md
node:
  devices: 4
  wiring: switch
  links: 18
  link_bandwidth: 50GB/s
  latency: 0.3us
  switch_reduces: true
  nodes_per_switch: 18
  sources:
    wiring and links: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
network:
  fabric: infiniband
  nics: 4
  nic_bandwidth: 400Gb/s
  pcie_bandwidth: 63GB/s
  latency: 1.35us
  uplink_latency: 0.4us
  nodes_per_leaf: 18
  rail_optimised: true
  sources:
    nics: oracle-quickstart/oci-gpu-quickstarts, nvidia/GB200
    pcie_bandwidth: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
