"""MSCCL's XML, which MSCCL and RCCL load to run an algorithm on GPUs."""

from meshsim.formats.msccl.reading import read_msccl
from meshsim.formats.msccl.writing import write_msccl

__all__ = ["read_msccl", "write_msccl"]
