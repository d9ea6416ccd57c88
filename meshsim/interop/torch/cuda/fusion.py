"""Pricing the operators of a compiled function: each chain of elementwise ones is one kernel.

The chain reads what it did not make itself, once. It writes its last result, and any other that
is read after it has ended, so its line of the log is amended as the program goes on.
"""

import sys
import weakref
from collections.abc import Sequence
from functools import partial
from types import FrameType

from meshsim.compute import MemoryBound
from meshsim.interop.torch.cuda import costs
from meshsim.interop.torch.cuda.gpus import StorageTag
from meshsim.interop.torch.internals import dispatch
from meshsim.runtime.accelerators import Accelerator


class _Chain:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.place = accelerator.launch(costs.work([], "fused"))
        self.known: weakref.WeakKeyDictionary[StorageTag, int] = weakref.WeakKeyDictionary()
        self.made: weakref.WeakSet[StorageTag] = weakref.WeakSet()
        self.nbytes = 0
        self.last: dict[int, int] = {}  # the bytes of its last results, until they are counted

    def add(self, nbytes: int, counts: int = 0) -> None:
        self.last.pop(counts, None)
        self.nbytes += nbytes
        total = MemoryBound(self.nbytes + sum(self.last.values()))
        self._accelerator.rewrite(self.place, costs.work([total], "fused"))


class Fusion:
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._calls: list[tuple[int, object, bool]] = []  # a frame's id and code; is it compiled
        self._nodes: set[int] = set()  # of autograd, which were made in compiled functions
        self._chain: _Chain | None = None

    def notice(self, frame: FrameType, is_compiled: bool | None) -> None:
        # The frame itself is not kept, since it would keep the call's tensors alive.
        self._calls = [call for call in self._calls if call[0] != id(frame)]
        if is_compiled is None:
            return
        if not self._is_called_compiled() and is_compiled:
            self._chain = None
        if self._calls or is_compiled:
            self._calls.append((id(frame), frame.f_code, is_compiled))

    def is_compiled(self) -> bool:
        """Whether the operator now running is of a compiled function, or of the backward of one."""
        if self._calls and self._is_called_compiled():
            self._nodes.add(dispatch.next_node() - 1)
            return True
        return bool(self._nodes) and dispatch.node_in_backward() in self._nodes

    def _is_called_compiled(self) -> bool:
        while self._calls:
            identity, code, is_compiled = self._calls[-1]
            frame: FrameType | None = sys._getframe()
            while frame and not (id(frame) == identity and frame.f_code is code):
                frame = frame.f_back
            if frame:
                return is_compiled
            self._calls.pop()
        return False

    def extend(
        self,
        reads: Sequence[tuple[StorageTag, int]],
        writes: Sequence[tuple[StorageTag, int]],
        in_place: bool,
    ) -> None:
        chain = self._chain
        if not chain or not self._accelerator.is_latest(chain.place):
            chain = self._chain = _Chain(self._accelerator)
        moved = 0
        for tag, nbytes in reads:
            if tag not in chain.made:
                count_write(tag)
                moved += max(nbytes - chain.known.get(tag, 0), 0)
                chain.known[tag] = max(nbytes, chain.known.get(tag, 0))
        chain.last = {}
        for tag, nbytes in writes:
            if in_place and tag not in chain.made:
                moved += nbytes
            elif not in_place or tag.unwritten:
                chain.last[id(tag)] = nbytes
                tag.unwritten = partial(chain.add, nbytes, id(tag))
            chain.made.add(tag)
        chain.add(moved)


def count_write(tag: StorageTag) -> None:
    """Something reads a storage from memory, so a chain that made it has to write it there."""
    if write := tag.unwritten:
        tag.unwritten = None
        write()
