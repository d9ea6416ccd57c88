"""The divisions that a plan must leave no remainder in, and the nearest plan that does so."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from meshsim.errors import ShardingError
from meshsim.models.attention_blocks import GroupedAttention, LinearAttention
from meshsim.models.blocks import Experts
from meshsim.models.parallelism import (
    Parallelism,
    changed_plan,
    divisors,
    expert_tp_of,
    nearest_divisor,
)
from meshsim.models.transformer import Transformer, undivided

# The name and size of a whole, and the name and number of its parts.
Division: TypeAlias = tuple[str, int, str, int]


def of_model(model: Transformer, plan: Parallelism) -> Iterator[Division]:
    for layer in model._kinds:
        attention, mlp = layer.attention, layer.mlp
        yield "heads", attention.heads, "tp", plan.tp
        if isinstance(attention, LinearAttention):
            yield "the key heads of linear attention", attention.key_heads, "tp", plan.tp
        # Past one device for each key-value head, as many devices must copy each.
        if isinstance(attention, GroupedAttention) and plan.tp % attention.kv_heads:
            yield "kv_heads", attention.kv_heads, "tp", plan.tp
        if isinstance(mlp, Experts):
            yield "experts", mlp.count, "ep", plan.ep
            yield "ffn", mlp.width, "expert_tp" if plan.expert_tp else "tp", expert_tp_of(plan)
            yield "the shared expert's width", mlp.shared_width, "tp", plan.tp
        else:
            yield "ffn", mlp.width, "tp", plan.tp
    if not model._routed:
        yield "experts", 1, "ep", plan.ep


def failure(divisions: Iterable[Division]) -> str | None:
    """The first that leaves a remainder, in words."""
    for whole, amount, part, parts in divisions:
        if amount % parts:
            remedy = f"{nearest_divisor(amount, parts):,} would divide it."
            return undivided(whole, amount, part, parts, remedy)
    return None


def with_nearest(
    objection: str, plan: Parallelism, dps: Iterable[int], works: Callable[[Parallelism], bool]
) -> ShardingError:
    """An error that names the plan which `works`, and whose sizes and devices differ least.

    It tries each of `dps`, and for each other size some that are below it.
    """

    def around(size: int) -> list[int]:
        halves = (2**n for n in range((size - 1).bit_length()))
        return [*sorted({*divisors(size), *halves, size - 1}, reverse=True)[:8], 1]

    def distance(sizes: dict[str, Any]) -> float:
        logs = {name: math.log(size / getattr(plan, name)) for name, size in sizes.items()}
        devices = sum(logs.get(axis, 0) for axis in ("dp", "tp", "pp", "cp"))
        return 4 * abs(devices) + sum(abs(each) + (each != 0) for each in logs.values())

    names = "tp", "pp", "cp", "ep", "microbatch", "interleave", "replicas", "expert_tp"
    options = {name: around(size) for name in names if (size := getattr(plan, name) or 1) > 1}
    options["dp"] = sorted(dps, key=lambda dp: abs(math.log(dp / plan.dp)))[:24]

    def made(change: dict[str, Any]) -> Parallelism | None:
        for schedule in dict.fromkeys([plan.schedule, "1f1b"]):
            if works(changed_plan(plan, **change, schedule=schedule)):
                with contextlib.suppress(ShardingError):
                    return replace(plan, **change, schedule=schedule)
        return None

    few = [
        dict(zip(chosen, sizes, strict=True))
        for count in range(4)
        for chosen in itertools.combinations(options, count)
        for sizes in itertools.product(*map(options.__getitem__, chosen))
    ]
    best = next(filter(made, sorted(few, key=distance)), None)
    if best is None:  # then start from one device, and take what can be had
        best = dict.fromkeys(options, 1)
        for name in [*options] * 2:
            tried = (best | {name: size} for size in options[name])
            best = next(filter(made, tried), best)
    nearest = made(best)
    advice = f" The nearest plan that works is {nearest}." if nearest else ""
    return ShardingError(objection + advice)
