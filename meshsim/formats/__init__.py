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
    "read_nccl_tests",
    "read_nvidia_smi",
    "write_chakra",
]

_NAMES_BY_MODULE = {
    "astra_sim": "read_astra_sim",
    "chakra.reader": "read_chakra",
    "chakra.writer": "write_chakra",
    "csv_table": "read_measurements",
    "hlo.reader": "read_hlo",
    "kineto.profile": "Profile read_kineto",
    "nccl_tests": "read_nccl_tests",
    "nvidia_smi": "read_nvidia_smi",
}

if TYPE_CHECKING:
    from meshsim.formats.astra_sim import read_astra_sim
    from meshsim.formats.chakra.reader import read_chakra
    from meshsim.formats.chakra.writer import write_chakra
    from meshsim.formats.csv_table import read_measurements
    from meshsim.formats.hlo.reader import read_hlo
    from meshsim.formats.kineto.profile import Profile, read_kineto
    from meshsim.formats.nccl_tests import read_nccl_tests
    from meshsim.formats.nvidia_smi import read_nvidia_smi
else:

    def __getattr__(name: str) -> object:
        return load_name(__name__, name, _NAMES_BY_MODULE)

    def __dir__() -> list[str]:
        return __all__
