version: 1
name: tpu-v5p
description: 3-D torus of up to 96 cubes of 4x4x4; whole cubes wrap
like: tpu-v5e
device:
  name: tpu-v5p
  memory: 95GiB
  memory_bandwidth: 2.8TB/s
  tflops: {bfloat16: 459}
  sources:
    all: jax-ml/scaling-book at 0819a7d, tpus.md
    memory: Google's Cloud TPU documentation, the page on v5p
torus:
  link_bandwidth: 90GB/s
  latency: 1us
  smallest: [2, 2, 1]
  largest: [16, 16, 24]
  cube: 4
  rewired: true
  sources:
    all: jax-ml/scaling-book at 0819a7d, tpus.md
    largest and rewired: Google's Cloud TPU documentation, on types and topologies
