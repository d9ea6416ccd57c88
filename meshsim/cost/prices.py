"""From a summary and a size to a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from meshsim.cost.schedule_summary import ScheduleSummary, limiting_kind
from meshsim.topology.network import Floats


@dataclass(frozen=True, eq=False)
class Overheads:
    """What software adds to ideal links, for one schedule under one protocol.

    It only adds, and no efficiency is above 1, so a calibrated time never beats the ideal one.
    """

    protocol: str | None
    efficiency: Floats  # by kind of link
    launch: Any = 0.0  # once a call
    hop: Any = 0.0  # on top of the wire's latency, inside a host
    remote_hop: Any = 0.0  # and between hosts
    chunk: Any = 0.0  # for each later chunk of a pipeline
    ramp: Any = 0.0  # a transfer that would take T at full speed takes T + sqrt(T * ramp)
    storing_ramp: Any = 0.0  # more of it, which fades past `ramp_bytes`, as chunks stop growing
    ramp_bytes: Any = np.inf
    copy: Any = 0.0  # seconds for each byte of the row, spent on a rank's own part
    # Hops that take H, beside a transfer that takes T, take this p-norm of the two.
    overlap: Any = 1.0


class Price:
    """The time of one schedule under one protocol, as a function of the size."""

    def __init__(self, summary: ScheduleSummary, overheads: Overheads | None) -> None:
        self.summary = summary
        self.overheads = overheads
        self._loads = summary.loads / (overheads.efficiency[..., None, :] if overheads else 1)
        self.per_byte: Floats = self._loads.max(axis=-1).sum(axis=-1)
        self._fixed: Floats = summary.latency
        self._adds = overheads if np.any(summary.hops) else None
        if added := self._adds:
            self._fixed = added.launch + summary.latency + added.chunk * summary.later_steps
            local = summary.hops - summary.remote_hops
            self._hops = added.hop * local + added.remote_hop * summary.remote_hops

    def by_cut(self, nbytes: float | Floats, cut: int | slice = slice(None)) -> Floats:
        """The time for each cut of the summary, or one. A column of sizes gives a row for each."""
        time = streaming = self.per_byte[cut] * nbytes
        if added := self._adds:
            ramp = added.ramp + added.storing_ramp / (1 + nbytes / added.ramp_bytes)
            time = self._with_hops(streaming) + np.sqrt(streaming * ramp) + added.copy * nbytes
        return np.asarray(self._fixed[cut] + time)

    def _with_hops(self, streaming: Any) -> Any:
        assert self._adds
        p = self._adds.overlap
        return (self._hops**p + streaming**p) ** (1 / p)

    def hops_shown(self, nbytes: float, cut: int) -> float:
        """The share of the library's time for hops that the transfer does not hide."""
        if not (self._adds and self._hops):
            return 1.0
        streaming = self.per_byte[cut] * nbytes
        return float(np.clip((self._with_hops(streaming) - streaming) / self._hops, 0, 1))

    def latency(self, nbytes: float, cut: int) -> float:
        hops = self._hops * self.hops_shown(nbytes, cut) if self._adds else 0.0
        return float(self._fixed[cut] + hops)

    def limiting_kind(self, cut: int) -> int | None:
        """The kind of link that most of the bandwidth term is spent waiting for."""
        loads = self._loads[cut]
        spent = np.bincount(limiting_kind(loads), loads.max(axis=1))
        return int(spent.argmax()) if spent.any() else None
