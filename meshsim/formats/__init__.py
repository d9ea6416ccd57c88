"""Readers for the files that people already have. docs/formats.md says what each accepts."""

from typing import TYPE_CHECKING

from meshsim.support.lazy import load_name

__all__ = [
    "Profile",
    "read_astra_sim",
    "read_chakra",
    "read_hlo",
    "read_kineto",
    "read_measurements",
    "read_msccl",
    "read_nccl_tests",
    "read_nccl_topology",
    "read_nvidia_smi",
    "read_rocm_smi",
    "read_slurm_topology",
    "write_chakra",
    "write_msccl",
]

_NAMES_BY_MODULE = {
    "astra_sim": "read_astra_sim",
    "chakra.reader": "read_chakra",
    "chakra.writer": "write_chakra",
    "csv_table": "read_measurements",
    "hlo.reader": "read_hlo",
    "kineto.profile": "Profile read_kineto",
    "msccl": "read_msccl write_msccl",
    "nccl_tests": "read_nccl_tests",
    "nccl_topology": "read_nccl_topology",
    "nvidia_smi": "read_nvidia_smi",
    "rocm_smi": "read_rocm_smi",
    "slurm": "read_slurm_topology",
}

if TYPE_CHECKING:
    from meshsim.formats.astra_sim import read_astra_sim
    from meshsim.formats.chakra.reader import read_chakra
    from meshsim.formats.chakra.writer import write_chakra
    from meshsim.formats.csv_table import read_measurements
    from meshsim.formats.hlo.reader import read_hlo
    from meshsim.formats.kineto.profile import Profile, read_kineto
    from meshsim.formats.msccl import read_msccl, write_msccl
    from meshsim.formats.nccl_tests import read_nccl_tests
    from meshsim.formats.nccl_topology import read_nccl_topology
    from meshsim.formats.nvidia_smi import read_nvidia_smi
    from meshsim.formats.rocm_smi import read_rocm_smi
    from meshsim.formats.slurm import read_slurm_topology
else:

    def __getattr__(name: str) -> object:
        return load_name(__name__, name, _NAMES_BY_MODULE)

    def __dir__() -> list[str]:
        return __all__
