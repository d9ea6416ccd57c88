"""What a reader had to assume or found amiss. The user is told, and the topology keeps it."""

import os
import warnings

import numpy as np

from meshsim.errors import counted
from meshsim.topology import Topology
from meshsim.topology.clusters import NODES_PER_LEAF
from meshsim.topology.network import Ints, cable
from meshsim.topology.parts import with_notes
from meshsim.units import Quantity, format_bandwidth


class ReaderNotes:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = path
        self._sentences: dict[str, None] = {}

    def add(self, sentence: str) -> None:
        self._sentences[sentence] = None

    def assume(self, what: str, argument: str) -> None:
        self.add(f"Assumed: {what} ({argument}=).")

    def bandwidth(self, given: Quantity | None, argument: str, usual: float, of: str) -> float:
        """The argument's or, if it was left out, the usual one."""
        if given is not None:
            return bandwidth_of(given, argument)
        self.assume(f"{format_bandwidth(usual)} {of}", argument)
        return usual

    def oversubscription(self, given: float | None, nodes: int) -> float:
        if given is None and nodes > 1:
            rails = f"a rail for each NIC, {NODES_PER_LEAF} nodes to a leaf"
            self.assume(f"{rails}, and full bandwidth above", "oversubscription")
        return 1 if given is None else given

    def check_switches(self, switches: list[Ints]) -> None:
        """Name the GPUs that have lost links to their NVLink switch."""
        links = np.sum(switches, axis=0) if switches else np.zeros(1, int)
        for gpu in np.flatnonzero(links < links.max()).tolist():
            has = f"has only {counted(int(links[gpu]), 'link')} to the NVLink switch"
            fault = has if links[gpu] else "is missing from the NVLink switch, and talks over PCIe"
            self.add(f"GPU{gpu} {fault}. Others have {counted(int(links.max()), 'link')} to it.")

    def on(self, topology: Topology) -> Topology:
        """Warn the reader's caller, and attach the notes."""
        if self._sentences:
            warnings.warn(f"{self._path}: {' '.join(self._sentences)}", stacklevel=3)
        return with_notes(topology, self._sentences)


def bandwidth_of(given: Quantity, argument: str) -> float:
    return cable(given, 0, what=argument).bandwidth
