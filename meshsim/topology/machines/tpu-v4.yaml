version: 1
name: tpu-v4
description: 3-D torus of up to 64 cubes of 4x4x4; whole cubes wrap
like: tpu-v5e
device:
  name: tpu-v4
  memory: 32GiB
  memory_bandwidth: 1.2TB/s
  tflops: {bfloat16: 275}
  sources:
    all: jax-ml/scaling-book at 0819a7d, tpus.md
    memory: Google's Cloud TPU documentation, the page on v4
torus:
  link_bandwidth: 45GB/s
  latency: 1us
  smallest: [2, 2, 1]
  largest: [16, 16, 16]
  cube: 4
  rewired: true
  sources:
    all: jax-ml/scaling-book at 0819a7d, tpus.md
    largest and rewired: Google's Cloud TPU documentation, on types and topologies
