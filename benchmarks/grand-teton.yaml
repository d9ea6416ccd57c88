version: 1
name: grand-teton
description: The H100 variant on which torchtitan's published runs were made
like: dgx-h100
device:
  name: h100-96gb
  memory: 96GiB
  memory_bandwidth: 2.4TB/s
  tflops: {bfloat16: 989, float16: 989, float32: 67, tfloat32: 494.5, float8_e4m3fn: 1979}
  sources:
    memory and bandwidth: pytorch/torchtitan at b5bcd76, benchmarks/
    tflops: Assumed to be a standard H100's. Its limit of 500 W, against 700 W, is not modelled
node: {devices: 8, wiring: switch, links: 18, link_bandwidth: 25GB/s, switch_reduces: true}
network: {nics: 8, nic_bandwidth: 400Gb/s, pcie_bandwidth: 63GB/s}
