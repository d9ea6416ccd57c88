"""A virtual GPU for each rank. Its tensors are CPU tensors whose storage carries a tag.

`tensors` and `interface` tell Python code that those are on "cuda". `operators` sees every operator
that then runs, and writes it into the rank's log as the kernel that `costs` says it is.
"""
