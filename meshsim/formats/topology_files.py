"""Telling the files that describe a network apart, for the command line."""

import re
from collections.abc import Callable
from pathlib import Path

from meshsim.formats.astra_sim import read_astra_sim
from meshsim.formats.nccl_topology import read_nccl_topology
from meshsim.formats.nvidia_smi import read_nvidia_smi
from meshsim.formats.rocm_smi import read_rocm_smi
from meshsim.formats.slurm import read_slurm_topology
from meshsim.topology import Topology

READERS_OF_ONE_HOST = (read_nccl_topology, read_rocm_smi, read_nvidia_smi)

_HEAD = 2**18  # bytes
_SIGNS: dict[str, Callable[..., Topology]] = {
    r"\A\W*\{": Topology.load,
    r"<system\b": read_nccl_topology,
    r"^[ \t]*(SwitchName|BlockName|RingName)\s*=": read_slurm_topology,
    r"between\s+two\s+GPUs": read_rocm_smi,
    r"GPU0\b": read_nvidia_smi,
    r"^npus_count\s*:": read_astra_sim,
}
_BY_SUFFIX: dict[str, Callable[..., Topology]] = {
    ".xml": read_nccl_topology,
    ".gz": read_nccl_topology,
    ".conf": read_slurm_topology,
}


def reader_of(path: str) -> Callable[..., Topology] | None:
    """By what is in the file, or else by its suffix. None for a machine's own YAML."""
    suffix = Path(path).suffix.lower()
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD).decode("utf-8-sig", "replace")
    except OSError:
        head = ""  # the reader will say why
    signs = (each for sign, each in _SIGNS.items() if re.search(sign, head, re.I | re.M))
    reader = next(signs, _BY_SUFFIX.get(suffix, Topology.load))
    return None if suffix in (".yaml", ".yml") and reader is not read_astra_sim else reader
