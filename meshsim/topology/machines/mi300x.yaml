version: 1
name: mi300x
description: 8 MI300X in a full mesh, 8 x 400 Gb/s RoCE
device:
  name: mi300x
  memory: 192GB
  memory_bandwidth: 5.3TB/s
  tflops:
    bfloat16: 1307.4
    float16: 1307.4
    float32: 163.4
    tfloat32: 653.7
    float8_e4m3fn: 2614.9
    float8_e5m2: 2614.9
  sources:
    all: stas00/ml-engineering at 744d01e, compute/accelerator/README.md
    float32: stas00/ml-engineering at 0074473, compute/accelerator/README.md
    tfloat32 and float8: ROCm/ROCm at 41a18f2, docs/conceptual/gpu-arch/mi300.md
node:
  devices: 8
  wiring: mesh
  links: 1
  link_bandwidth: 64GB/s
  latency: 0.6us
  sources:
    wiring and links: ROCm/ROCm at e396b48, docs/conceptual/gpu-arch/mi300.md
    latency: No vendor figure is known. The LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
network:
  fabric: roce
  nics: 8
  nic_bandwidth: 400Gb/s
  pcie_bandwidth: 63GB/s
  latency: 1.35us
  uplink_latency: 0.4us
  nodes_per_leaf: 32
  rail_optimised: true
  sources:
    nics: Unconfirmed, a typical node
    pcie_bandwidth: stas00/ml-engineering at 744d01e, network/README.md
    latency: No vendor figure is known. Half of the LL ring hop of NCCL 2.30.7, src/graph/tuning.cc
    uplink_latency: Assumed, for one switch and some tens of metres of fibre
    leaves and rails: Assumed, since each site wires its own
