"""A plan: how a training step is split over devices."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal

from meshsim.compute.kernels import flag
from meshsim.errors import ShardingError, unknown, whole_number
from meshsim.models.transformer import undivided
from meshsim.topology.network import MAX_DEVICES

# Megatron's order, from the axis whose neighbours are furthest apart to the innermost one.
AXES = ("pp", "dp", "ep", "cp", "tp")
RECOMPUTE = ("none", "selective", "full")
SCHEDULES = ("1f1b", "gpipe", "zero_bubble", "dualpipe")


@dataclass(frozen=True, repr=False)
class Parallelism:
    """A plan: how a model and its batch are split over dp x tp x pp x cp devices.

    Args:
        dp: The ways of data parallelism, which splits the batch.
        tp: The ways of tensor parallelism, which splits each matrix.
        pp: The stages of the pipeline, which splits the layers.
        cp: The ways of context parallelism, which splits each sequence.
        ep: The ways of expert parallelism. As in Megatron, it takes no more devices: it regroups
            those of a stage.
        microbatch: The sequences that go through a stage together.
        interleave: The chunks of layers on each stage.
        zero: The stage of ZeRO. 1 shards the optimizer's state, 2 the gradients too, and 3 the
            weights too.
        recompute: What the backward pass works out again: "none", "selective" or "full".
        sequence_parallel: Whether tp also splits the activations between the matmuls, along the
            sequence.
        order: The axes as they lie on the hardware, outermost first. Those of size 1 may be left
            out. The default is Megatron's.
        overlap: The axes whose communication runs beside compute. True is all, False none, and None
            what the software does.
        flash_attention: Whether attention is fused. None is what the software does.
        schedule: The order of a pipeline's passes: "1f1b", "gpipe", "zero_bubble" or "dualpipe".
        replicas: The copies of ZeRO's shards, as in HSDP. ZeRO then shards over `dp / replicas`.
        expert_tp: The ways that each expert is split. None is tp where ep divides dp x cp, and
            otherwise 1.

    Raises:
        ShardingError: If a value is out of range, or sizes do not divide. It names the nearest that
            do.

    Example:
        >>> plan = Parallelism(dp=8, ep=4, tp=2, zero=1)
        >>> plan.devices, plan.shape
        (16, {'dp': 2, 'ep': 4, 'tp': 2})
        >>> folded = Parallelism(dp=16, tp=2, ep=32)
        >>> folded.shape, folded.expert_shape
        ({'dp': 16, 'tp': 2}, {'dp': 1, 'ep': 32, 'tp': 1})
    """

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    microbatch: int = 1
    interleave: int = 1
    zero: int = 0
    recompute: Literal["none", "selective", "full"] = "none"
    sequence_parallel: bool = False
    _: KW_ONLY
    order: Sequence[str] = AXES
    overlap: Sequence[str] | bool | None = None
    flash_attention: bool | None = None
    schedule: Literal["1f1b", "gpipe", "zero_bubble", "dualpipe"] = "1f1b"
    replicas: int = 1
    expert_tp: int | None = None

    def __post_init__(self) -> None:
        known = self.__dict__
        for name in (*AXES, "microbatch", "interleave", "replicas"):
            known[name] = whole_number(known[name], name, ShardingError, 1, MAX_DEVICES)
        known["zero"] = whole_number(self.zero, "zero", ShardingError, 0, 3)
        known["sequence_parallel"] = flag(
            self.sequence_parallel, "sequence_parallel", ShardingError
        )
        known["overlap"] = overlapped_axes(self.overlap)
        if self.flash_attention is not None:
            known["flash_attention"] = flag(self.flash_attention, "flash_attention", ShardingError)
        if self.recompute not in RECOMPUTE:
            raise ShardingError(unknown("recompute", self.recompute, RECOMPUTE))
        if self.schedule not in SCHEDULES:
            raise ShardingError(unknown("schedule", self.schedule, SCHEDULES))
        if self.expert_tp is not None:
            known["expert_tp"] = whole_number(self.expert_tp, "expert_tp", ShardingError)
        self._check_divisions()
        known["order"] = self._canonical(axes_in(self.order, "order"))

    def _check_divisions(self) -> None:
        if self.interleave > 1 and self.pp == 1:
            raise ShardingError(f"interleave={self.interleave} needs a pipeline, and pp is 1.")
        if self.dp % self.replicas:
            remedy = f"The nearest plan has replicas={nearest_divisor(self.dp, self.replicas)}."
            raise ShardingError(undivided("dp", self.dp, "replicas", self.replicas, remedy))
        stage = self.dp // self.replicas * self.cp * self.tp
        split = expert_tp_of(self)
        if stage % (self.ep * split):
            whole = "dp / replicas x cp x tp" if self.replicas > 1 else "dp x cp x tp"
            if stage % self.ep:
                fix = (
                    f"ep={nearest_divisor(stage // math.gcd(stage, self.expert_tp or 1), self.ep)}"
                )
                fix += f", or dp={math.lcm(self.dp // self.replicas, self.ep) * self.replicas}"
            else:
                fix = f"expert_tp={nearest_divisor(stage // self.ep, split)}"
            remedy = f"Experts are spread over those devices, so the nearest plan has {fix}."
            part = "ep x expert_tp" if split > 1 else "ep"
            raise ShardingError(undivided(whole, stage, part, self.ep * split, remedy))

    def _canonical(self, named: tuple[str, ...]) -> tuple[str, ...]:
        """An axis of size 1 has no place, so it must not tell equal plans apart."""
        carved = [axis for axis in named if self._size(axis, folded=False) > 1]
        is_usual = carved == sorted(carved, key=AXES.index)
        folded = (
            self._must_fold or (self.ep > 1 and "ep" not in named) or (is_usual and self.cp > 1)
        )
        if folded and "ep" in named and (self.dp == self.ep or "dp" not in named):
            named = tuple("dp" if axis == "ep" else axis for axis in named if axis != "dp")
        for axis in AXES:
            if axis not in named and self._size(axis, folded) > 1:
                raise ShardingError(f"the order {named} leaves out {axis!r}. Give it a place.")
        order = [axis for axis in named if self._size(axis, folded) > 1]
        if order == sorted(order, key=AXES.index):
            return AXES
        absent = [axis for axis in AXES if axis not in order and (axis != "ep" or self.ep == 1)]
        return (*absent, *order)

    @property
    def devices(self) -> int:
        """How many devices it takes."""
        return self.dp * self.tp * self.pp * self.cp

    @property
    def shape(self) -> dict[str, int]:
        """The mesh: its axes of more than one device, outermost first.

        Where ep takes devices of dp alone, it is an axis. Folded over others, it is not.
        """
        folded = self._is_folded
        return {axis: size for axis in self.order if (size := self._size(axis, folded)) > 1}

    @property
    def expert_shape(self) -> dict[str, int]:
        """A stage's devices as experts use them: copies of each, experts, and parts of one."""
        copies = self.dp * self.cp * self.tp // (self.ep * expert_tp_of(self))
        return {"dp": copies, "ep": self.ep, "tp": expert_tp_of(self)}

    @property
    def _must_fold(self) -> bool:
        return self.dp // self.replicas % self.ep > 0 or expert_tp_of(self) != self.tp

    @property
    def _is_folded(self) -> bool:
        """Whether ep takes neighbouring devices, of whichever axes, as it does in Megatron."""
        return self._must_fold or "ep" not in self.order or (self.order == AXES and self.cp > 1)

    def _size(self, axis: str, folded: bool) -> int:
        carved = 1 if folded else self.ep
        size: int = {"dp": self.dp // carved, "ep": carved}.get(axis) or getattr(self, axis)
        return size

    def __repr__(self) -> str:
        given = {f.name: value for f in fields(self) if (value := vars(self)[f.name]) != f.default}
        if "order" in given:
            given["order"] = tuple(self.shape)
        return f"Parallelism({', '.join(f'{name}={value!r}' for name, value in given.items())})"


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def nearest_divisor(number: int, wanted: int) -> int:
    """The largest that is no more than `wanted`."""
    return max(n for n in divisors(number) if n <= wanted)


def axes_in(names: object, what: str) -> tuple[str, ...]:
    """Distinct axes, from a list of them or from text such as "dp,tp"."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    if not isinstance(names, Iterable):
        raise ShardingError(f"{what} names axes, as in ('dp', 'tp'), and {names!r} does not.")
    axes = tuple(names)
    for i, axis in enumerate(axes):
        if axis not in AXES:
            raise ShardingError(f"in {what}: {unknown('axis', axis, AXES)}")
        if axis in axes[:i]:
            raise ShardingError(f"{what} names the axis {axis!r} twice. Name it once.")
    return axes


def overlapped_axes(overlap: object) -> tuple[str, ...] | None:
    if overlap is None:
        return None
    if isinstance(overlap, bool):
        return AXES if overlap else ()
    return tuple(sorted(axes_in(overlap, "overlap"), key=AXES.index))


def expert_tp_of(plan: Parallelism) -> int:
    """`expert_tp`, or its default."""
    return plan.expert_tp or (1 if plan.dp // plan.replicas * plan.cp % plan.ep else plan.tp)


def group_sizes(plan: Parallelism) -> dict[str, int]:
    """How many devices take part in a transfer, by whom it is among."""
    replicas = plan.replicas if plan.zero else 1
    split = expert_tp_of(plan)
    shards = plan.dp // replicas * plan.cp
    return {
        "tp": plan.tp,
        "cp": plan.cp,
        "ep": plan.ep,
        "pp": plan.pp,
        "dp": shards,
        "replicas": replicas,
        "expert_dp": shards * plan.tp // (plan.ep * split),
        "expert_replicas": replicas,
        "expert_tp": split,
    }


def changed_plan(plan: Parallelism, **changes: object) -> Parallelism:
    """Like `dataclasses.replace`, for values that have been checked, and ten times as quick."""
    changed = object.__new__(Parallelism)
    changed.__dict__.update(plan.__dict__, **changes)
    return changed
