"""The operations that a layer is made of, forward and backward. They say what is done, not when."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from meshsim.compute import Matmul
from meshsim.compute.dtypes import BITS
from meshsim.compute.kernels import Kernel
from meshsim.models.blocks import Experts

HALF = 2  # bytes in a weight or an activation
FLOAT = 4  # and in a logit, the running total of a softmax, or a master weight

_AXIS_OF = {"expert_tp": "tp"} | dict.fromkeys(("expert_dp", "replicas", "expert_replicas"), "dp")


class Transfer(NamedTuple):
    """A collective `among` the devices of an axis, or of another of a plan's kinds of group."""

    among: str
    collective: str
    nbytes: int
    routing: Experts | None = None  # if it carries a copy of each token for each of its experts

    @property
    def axis(self) -> str:
        """What its time is counted under."""
        return _AXIS_OF.get(self.among, self.among)


class Overlap(NamedTuple):
    """Transfers along one axis that can run beside some work. If not, they go before and after.

    If it `trails`, those `after` start when the work is done, and run beside whatever follows.
    """

    before: tuple[Transfer, ...]
    work: "Pass"
    after: tuple[Transfer, ...] = ()
    trails: bool = False


class OfWeights(NamedTuple):
    """Work on the gradient of weights. No other layer needs it, so a schedule may put it off."""

    work: "Pass"


Item: TypeAlias = Kernel | Transfer | Overlap | OfWeights
Pass: TypeAlias = tuple[Item, ...]


class Op(NamedTuple):
    """A piece of a model. `saved` is the bytes that its forward pass keeps for the backward one."""

    forward: Pass = ()
    backward: Pass = ()
    saved: int = 0


def chain(*ops: Op) -> Op:
    """One after another. The backward pass meets them in reverse."""
    return Op(
        tuple(item for op in ops for item in op.forward),
        tuple(item for op in reversed(ops) for item in op.backward),
        sum(op.saved for op in ops),
    )


def recomputed(op: Op, saved: int) -> Op:
    """Keep only `saved` bytes, and run the forward pass again just before the backward one."""
    return Op(op.forward, op.forward + op.backward, saved)


def changed(items: Pass, change: Callable[[Item], Pass]) -> Pass:
    """With something in place of each item, those inside an overlap included."""
    found: list[Item] = []
    for item in items:
        if isinstance(item, Overlap):
            found.append(item._replace(work=changed(item.work, change)))
        else:
            found += change(item)
    return tuple(found)


def split(backward: Pass) -> tuple[Pass, Pass]:
    """The work for the gradient of the input, and that for the gradients of the weights."""
    later: list[Item] = []

    def kept(item: Item) -> Pass:
        if not isinstance(item, OfWeights):
            return (item,)
        later.extend(item.work)
        return ()

    return changed(backward, kept), tuple(later)


def settled(items: Pass, sizes: Mapping[str, int], overlap: Collection[str]) -> Pass:
    """Less the transfers that have no one to talk to, and with overlap only along some axes."""
    found: list[Item] = []
    for item in items:
        if isinstance(item, Overlap):
            found += settled_around(settled(item.work, sizes, overlap), item, sizes, overlap)
        elif isinstance(item, OfWeights):
            found += item.work
        elif not isinstance(item, Transfer) or sizes[item.among] > 1:
            found.append(item)
    return tuple(found)


def settled_around(
    work: Pass, item: Overlap, sizes: Mapping[str, int], overlap: Collection[str]
) -> Pass:
    """The same for one overlap, whose `work` is settled already."""
    before = tuple([each for each in item.before if sizes[each.among] > 1])
    after = tuple([each for each in item.after if sizes[each.among] > 1])
    if (before or after) and (before or after)[0].axis in overlap:
        return (Overlap(before, work, after, item.trails),)
    return before + work + after


def in_order(items: Pass) -> Iterator[Kernel | Transfer]:
    """Every kernel and transfer."""
    for item in items:
        if isinstance(item, Overlap):
            yield from in_order(item.before + item.work + item.after)
        elif isinstance(item, OfWeights):
            yield from in_order(item.work)
        else:
            yield item


@functools.lru_cache(maxsize=4096)  # many plans of a search have the same
def matmul(rows: int, inner: int, columns: int, batch: int = 1, dtype: str = "bfloat16") -> Op:
    """A product, whose backward pass is two more: the gradient of each operand."""
    shapes = (rows, columns, inner), (rows, inner, columns), (inner, columns, rows)
    quantised = BITS[dtype] < 16
    product, of_left, of_right = (Matmul(*each, dtype, batch, quantised) for each in shapes)
    return Op((product,), (of_left, of_right))


class Splitting(NamedTuple):
    """How devices share a matrix, and the activations around it."""

    among: str
    by_sequence: bool  # between matrices, each keeps only its own tokens
    narrowing: float = 1.0  # what a matmul's input shrinks to, where it is quantised and gathered

    def columns(self, product: Op, nbytes: int) -> Op:
        """Every device needs the whole input, of `nbytes`, and gets a part of its gradient.

        That gradient can travel while the weights' gradient is worked out.
        """
        of_input, of_weights = product.backward[:-1], product.backward[-1:]
        if not self.by_sequence:
            total = Overlap((), of_weights, (Transfer(self.among, "all_reduce", nbytes),))
            return product._replace(backward=(*of_input, total))
        # A device keeps only its part of the input, so the backward pass must gather it again.
        gather, scatter = self._both_ways(nbytes)
        backward = Overlap(gather, of_input), Overlap((), of_weights, scatter)
        return Op((Overlap(gather, product.forward),), backward, product.saved)

    def rows(self, op: Op, nbytes: int) -> Op:
        """Every device gets a partial sum of the output, of `nbytes`."""
        if not self.by_sequence:
            return op._replace(forward=(*op.forward, Transfer(self.among, "all_reduce", nbytes)))
        gather, scatter = self._both_ways(nbytes)
        first = max(1, len(op.backward) - 1)
        backward = Overlap(gather, op.backward[:first]), *op.backward[first:]
        return Op((Overlap((), op.forward, scatter),), backward, op.saved)

    def _both_ways(self, nbytes: int) -> tuple[tuple[Transfer], tuple[Transfer]]:
        gather = Transfer(self.among, "all_gather", round(nbytes * self.narrowing))
        return (gather,), (Transfer(self.among, "reduce_scatter", nbytes),)
