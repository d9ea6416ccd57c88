"""Reading what PyTorch's profiler wrote.

`events` reads one rank's file, and `collectives` finds what each of its NCCL kernels did.
`dependencies` works out what waited for what on that rank, and `matching` joins the ranks at their
collectives. `workloads` writes all that down as workloads, which `profile` hands to the engine.

Times are in microseconds, as in the files, until they are written down.
"""
