"""Writing passes down as the operations of a workload, on a plan's ranks."""

import itertools
from collections.abc import Callable, Hashable

import numpy as np

from meshsim.compute.kernels import Kernel
from meshsim.models.operations import Overlap, Pass, Transfer
from meshsim.models.placement import Ranks
from meshsim.topology.network import Ints
from meshsim.workloads.actions import COMPUTE_STREAM, DELAY, Action, Compute, Repeat
from meshsim.workloads.program import Draft
from meshsim.workloads.workload import Workload


class Sheet:
    """A workload being written. Its kernels take `pace` times their estimates."""

    def __init__(self, ranks: Ranks, pace: float) -> None:
        self.ranks = ranks
        self.pace = pace
        self.draft = Draft()
        self._blocks: dict[Hashable, Repeat] = {}
        self._groups: dict[str, int] = {}
        self.everyone = self.draft.number_of(ranks.along(()))
        self.stages = [self.draft.number_of(ranks.along((), s)) for s in range(ranks.plan.pp)]

    def groups(self, among: str) -> int:
        if among not in self._groups:
            self._groups[among] = self.draft.number_of(self.ranks.groups(among))
        return self._groups[among]

    def pairs(self, stage: int, peer: int) -> int:
        return self.draft.number_of(self.ranks.stage_pairs(stage, peer))

    def block(self, key: Hashable, write: Callable[["Line"], object]) -> Repeat:
        """What `write` adds to a line. It is written once for each key."""
        if key not in self._blocks:
            self._blocks[key] = self.draft.block(lambda: write(Line(self)))
        return self._blocks[key]

    def workload(self, sustained: bool, others: Ints | None = None) -> Workload:
        """`others` has the devices of any further ranks, which follow those of the plan."""
        devices = self.ranks.devices if others is None else np.append(self.ranks.devices, others)
        written = self.draft.program(len(devices))._replace(
            axes=tuple(self.ranks.shape.items()) if others is None else (),
            devices=None if np.array_equal(devices, np.arange(len(devices))) else devices,
            sustained=sustained,
            interference=self.ranks.software.interference,
        )
        return Workload(written)


class Line:
    """The compute stream within one block, and the transfers that run beside it."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._draft = sheet.draft
        self.awaited: list[int] = []  # by whatever comes next
        self._last: int | None = None

    def add(self, action: Action, amount: float, name: str = "", groups: int | None = None) -> int:
        groups = self._sheet.everyone if groups is None else groups
        awaited = self.awaited
        self._last = self._draft.add(action, amount, groups, COMPUTE_STREAM, name, awaited)
        self.awaited = []
        return self._last

    def here(self, why: str = "") -> int:
        """A row that ends when the stream has got this far."""
        return self.add(DELAY, 0.0, why) if self._last is None or self.awaited else self._last

    def repeat(self, block: Repeat, times: int) -> None:
        self._last = self._draft.add(block, times, self._sheet.everyone)

    def start(self, transfers: Pass) -> list[int]:
        """Begin transfers, each on the stream of its axis, and do not wait for them."""
        rows = []
        for each in (item for item in transfers if isinstance(item, Transfer)):
            for leg, (action, nbytes, among) in enumerate(self._sheet.ranks.legs(each)):
                groups = self._sheet.groups(among)
                stream = among if leg else each.axis
                rows.append(self._draft.add(action, nbytes, groups, stream, "", [self.here()]))
        return rows

    def wait_for_buckets(self, why: str) -> None:
        self.awaited.append(self._draft.add(DELAY, 0.0, self._sheet.everyone, "dp"))
        self.here(why)

    def run(self, items: Pass, name: str = "") -> None:
        """Kernels in a row make one operation."""
        for _, alike in itertools.groupby(items, lambda item: isinstance(item, Kernel)):
            run = tuple(alike)
            if kernels := tuple(each for each in run if isinstance(each, Kernel)):
                flops = sum(each.flops for each in kernels)
                self.add(Compute(kernels, flops), self._sheet.pace, name)
            for item in run:
                if isinstance(item, Overlap):
                    self._overlap(item, name)
                elif isinstance(item, Transfer):
                    self.transfer(item)

    def transfer(self, transfer: Transfer) -> None:
        (action, nbytes, among), *others = self._sheet.ranks.legs(transfer)
        if others:
            started = self.start((transfer,))
            self.awaited += started
        else:
            self.add(action, nbytes, "", self._sheet.groups(among))

    def _overlap(self, item: Overlap, name: str) -> None:
        started = self.start(item.before if item.trails else item.before + item.after)
        self.run(item.work, name)
        self.awaited += started
        if item.trails and item.after:
            self.wait_for_buckets("gradients")  # only one may be on its way
            self.start(item.after)
