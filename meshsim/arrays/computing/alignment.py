"""Where an operation's operands must be, and where its result then is.

Each mesh axis can do one job: cut one label, or carry partial sums through. If the operands ask
two jobs of an axis, or two cuts of a label, each way out is priced and the cheapest is taken.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from meshsim.arrays.computing.operation import Labels, Operation
from meshsim.arrays.resharding.moves import are_nested
from meshsim.arrays.resharding.planner import cached_plan
from meshsim.arrays.spec_rules import Axes
from meshsim.arrays.tiling import Tiling, tiling
from meshsim.errors import ShardingError
from meshsim.schedules.collectives import check_reduction
from meshsim.sharding import Mesh, P, PartitionSpec
from meshsim.sharding.mesh import axis_sizes_of, mesh_key
from meshsim.sharding.spec import axes_of
from meshsim.support.caches import remember
from meshsim.topology.parts import memo_of

_MOST_WAYS = 256


class Alignment(NamedTuple):
    operands: tuple[Tiling, ...]
    result: Tiling


class _Carry(NamedTuple):
    """The job of passing these operands' partial sums along an axis on to the result."""

    axis: str
    operands: tuple[int, ...]


_Way = dict[Hashable, Axes]  # the axes given to each label, and to each _Carry


def align(
    op: Operation, mesh: Mesh, operands: tuple[Tiling, ...], out_spec: PartitionSpec | None
) -> Alignment:
    def cheapest() -> Alignment:
        ways = itertools.islice(_ways(_choices(op, operands, out_spec), set()), _MOST_WAYS)
        options = [_alignment(op, mesh, operands, way) for way in ways]
        if len(options) == 1:
            return options[0]
        # In a tie, the way that cuts the work finest is best, and so it is tried first.
        options.sort(key=lambda option: -option.result.count(option.result.block_axes))
        best = options[0]
        least = math.inf
        for option in options:
            if (time := _time(mesh, operands, option, out_spec, least)) < least:
                best = option
                least = time * (1 - 1e-9)
        return best

    known: dict[Hashable, Any] = remember(memo_of(mesh.topology), Alignment, dict)
    return remember(known, (op, mesh_key(mesh), operands, out_spec), cheapest)


def _choices(
    op: Operation, operands: Sequence[Tiling], out_spec: PartitionSpec | None
) -> list[tuple[Hashable, list[Axes]]]:
    """For each job, the axes that it could be given."""
    asked: dict[Hashable, list[Axes]] = {}
    for labels, operand in zip(op.inputs, operands, strict=True):
        for label, axes in zip(labels, operand.cuts, strict=True):
            if label is not None and label not in op.whole:
                asked.setdefault(label, []).append(axes)
    for group in op.linear_in:
        # A change of dtype rounds or wraps each piece, which is not linear.
        if all(operands[i].dtype == op.dtype for i in group):
            for name in operands[group[0]].partial_axes:
                if all(name in operands[i].spec.unreduced for i in group):
                    asked[_Carry(name, group)] = [(name,)]
    jobs = Counter(name for each in asked.values() for name in set().union(*each))
    wished = dict(zip(op.output, map(axes_of, out_spec or ()), strict=False))
    choices = []
    for job, each in asked.items():
        longest = sorted(each, key=len)[-1]
        wish = wished.get(job, ())
        if all(are_nested(axes, longest) for axes in each) and all(jobs[a] == 1 for a in longest):
            options = [longest, wish] if wish[: len(longest)] == longest else [longest]
        else:
            options = [axes[:n] for axes in (*each, wish) for n in range(len(axes), -1, -1)]
        choices.append((job, list(dict.fromkeys(options))))
    return choices


def _ways(choices: list[tuple[Hashable, list[Axes]]], busy: set[str]) -> Iterator[_Way]:
    """Each combination of choices that gives no axis two jobs."""
    if not choices:
        yield {}
        return
    (job, options), *others = choices
    for axes in filter(busy.isdisjoint, options):
        for way in _ways(others, busy.union(axes)):
            yield {job: axes, **way}


def _alignment(op: Operation, mesh: Mesh, operands: Sequence[Tiling], way: _Way) -> Alignment:
    def cuts(labels: Labels) -> tuple[Axes, ...]:
        return tuple(way.get(label, ()) for label in labels)

    carries = [job for job, axes in way.items() if isinstance(job, _Carry) and axes]
    placed = []
    for i, (labels, operand) in enumerate(zip(op.inputs, operands, strict=True)):
        partial = frozenset(carry.axis for carry in carries if i in carry.operands)
        stays = (cuts(labels), partial) == (operand.cuts, operand.spec.unreduced)
        placed.append(operand if stays else operand.with_spec(P(*cuts(labels), unreduced=partial)))
    unreduced = {name for job, axes in way.items() if job not in op.output for name in axes}
    if unreduced:
        check_reduction("sum", op.dtype, ShardingError)
    alike = (x for labels, x in zip(op.inputs, operands, strict=True) if labels == op.output)
    spec = result_spec(cuts(op.output), unreduced, operands, alike)
    return Alignment(tuple(placed), tiling(op.shape, op.dtype, spec, axis_sizes_of(mesh)))


def result_spec(
    cuts: Sequence[Axes], unreduced: Set[str], operands: Iterable[Tiling], alike: Iterable[Tiling]
) -> PartitionSpec:
    """It has an entry for each dimension, unless one of `alike` spells the same cuts shorter."""
    length = next((len(each.spec) for each in alike if each.cuts == tuple(cuts)), len(cuts))
    marked = {name for each in operands for name in each.spec.reduced}
    return P(*cuts[:length], unreduced=unreduced, reduced=marked.difference(unreduced, *cuts))


def _time(
    mesh: Mesh,
    operands: Sequence[Tiling],
    option: Alignment,
    out_spec: PartitionSpec | None,
    to_beat: float,
) -> float:
    """Partial sums in the result are a debt, so the time to reduce them counts."""
    result = option.result
    end = result.spec.update(unreduced=frozenset()) if out_spec is None else out_spec
    specs = [*(each.spec for each in option.operands), end]
    time = 0.0
    for source, spec in zip([*operands, result], specs, strict=True):
        if time < to_beat and spec != source.spec:
            time += cached_plan(mesh, source, spec, mesh).time
    return time
