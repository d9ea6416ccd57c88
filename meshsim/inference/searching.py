"""`search`: each plan at a ladder of concurrencies, up to the most that fit and meet the limits."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from numpy.typing import DTypeLike

from meshsim.errors import FormatError, ShardingError, whole_number
from meshsim.inference.pool import Pool
from meshsim.inference.ranking import Limits, Ranking, merit
from meshsim.inference.service import MAX_CONCURRENCY, Service, as_served, service_of
from meshsim.inference.serving import Serving
from meshsim.inference.steady import ClosedLoop
from meshsim.models import catalogue
from meshsim.models.choices import listed, values_to_try
from meshsim.models.parallelism import Parallelism, divisors
from meshsim.models.software import Software
from meshsim.sweeps.running import run_all
from meshsim.topology import Topology
from meshsim.units import Quantity, parse_time

_MOST_TASKS = 32  # each carries the topology to its worker
_USUAL_TP = 16
_USUAL_PP = (1, 2, 4, 8)
_CLOSE_ENOUGH = 1.03  # to the highest concurrency that meets the limits


def search(
    model: catalogue.ModelLike,
    topology: Topology,
    input_len: int,
    output_len: int,
    ttft: Quantity | None = None,
    tpot: Quantity | None = None,
    executor: Executor | None = None,
    *,
    dtype: DTypeLike = "bfloat16",
    kv_dtype: DTypeLike | None = None,
    software: Software | str | None = None,
    concurrency: int | Sequence[int] | None = None,
    progress: bool = True,
    **given: Any,
) -> Ranking:
    """Find the plans and concurrencies that serve the most tokens for each GPU, within limits.

    Each plan has as many replicas as the topology has room for. Ctrl-C returns what has been found.

    Args:
        model: A Transformer, or anything that `model` takes.
        topology: The cluster.
        input_len: The tokens of each request's prompt.
        output_len: The tokens of each answer.
        ttft: The longest time to the first token, in seconds or as text such as "2s". None is no
            limit.
        tpot: The same for each later token.
        executor: Runs the plans, as in `sweep`. None runs them in this thread.
        dtype: That of the weights, as for `serve`.
        kv_dtype: That of the cache, as for `serve`.
        software: The engine, as for `serve`.
        concurrency: The requests in flight, or a list of such numbers to try. With None, they
            double until memory or a limit stops that, and the search then closes in.
        progress: Whether a long search shows how far it has come.
        **given: `dp`, `tp`, `pp`, `ep` or `expert_tp`. A value fixes it, and a list gives those to
            try.

    Returns:
        The points that fit and meet the limits, most tokens a second for each GPU first.

    Raises:
        ShardingError: If no plan makes sense, or a keyword is unknown.
        FormatError: If a limit is no time above zero.

    Example:
        >>> from meshsim import hardware
        >>> found = search("llama3-70b", hardware("dgx-h100"), 1024, 1024, tpot="25ms", pp=1)
        >>> found[0].fits, found[0].tpot <= 0.025
        (True, True)
    """
    service = service_of(model, topology, input_len, output_len, dtype, kv_dtype, software)
    limits = Limits(_limit(ttft, "ttft"), _limit(tpot, "tpot"))
    wanted = [] if concurrency is None else listed("concurrency", concurrency)
    wanted = sorted(
        {whole_number(n, "concurrency", ShardingError, 1, MAX_CONCURRENCY) for n in wanted}
    )
    plans = _plans(service, values_to_try(given, ("dp", "tp", "pp", "ep", "expert_tp")))
    count = min(len(plans), _MOST_TASKS)
    tasks = [partial(_explore, service, plans[i::count], limits, wanted) for i in range(count)]
    results, errors, interrupted = run_all(tasks, executor, "searching", progress)
    if errors:  # the best plan may be among those that were lost
        raise errors[min(errors)]
    points = sorted((point for task in sorted(results) for point in results[task]), key=merit)
    fitting = [point for point in points if point.fits]
    meeting = [point for point in fitting if limits.excess(point) <= 1]
    smallest = min(points, key=lambda point: point.memory.total, default=None)
    closest = None if meeting else min(fitting, key=limits.excess, default=smallest)
    return Ranking(service, limits, meeting, closest, len(points), interrupted)


def _limit(given: Quantity | None, what: str) -> float:
    try:
        seconds = math.inf if given is None else parse_time(given)
    except FormatError as error:
        raise FormatError(f"{what}: {error}") from None
    if not seconds:
        raise FormatError(f"{what} must be above zero. Leave it out for no limit.")
    return seconds


def _plans(service: Service, given: Mapping[str, list[Any]]) -> list[Parallelism]:
    model = service.model
    allocation = service.allocation
    plans = []
    reasons = []
    sizes = itertools.product(
        given.get("tp", [n for n in divisors(model.heads) if n <= _USUAL_TP]),
        given.get("pp", _USUAL_PP),
        given.get("ep", divisors(model.experts)),
        given.get("expert_tp", [None]),
    )
    for tp, pp, ep, split in sizes:
        if split is None and ep > 1:  # what ep leaves of a group of tp, as `serve` has it
            split = tp // math.gcd(tp, ep)
        unit = math.lcm(tp, ep * (split or 1)) // tp  # the replicas that share one set of experts
        for dp in given.get("dp", [max(1, len(allocation.devices) // (unit * tp * pp)) * unit]):
            try:
                plan = Parallelism(dp, tp, pp, ep=ep, expert_tp=split)
                reason = service.objection(plan, allocation)
            except ShardingError as error:
                reason = str(error)
            if reason:
                reasons.append(reason)
            else:
                plans.append(plan)
    if not plans:
        raise ShardingError(f"no plan makes sense for {service}. For instance, {reasons[0]}")
    return plans


def _explore(
    service: Service, plans: Sequence[Parallelism], limits: Limits, wanted: Sequence[int]
) -> list[Serving]:
    points: list[Serving] = []
    for plan in plans:
        pool = Pool(service, as_served(plan), service.allocation)
        points += (_point(plan, pool, n) for n in wanted) if wanted else _ladder(plan, pool, limits)
    return points


def _point(plan: Parallelism, pool: Pool, concurrency: int) -> Serving:
    loop = ClosedLoop(pool, concurrency)
    memory = max(loop.held(is_prefill=False), key=lambda each: each.total)
    return Serving(plan, concurrency, *loop.screened(), memory, loop)


def _ladder(plan: Parallelism, pool: Pool, limits: Limits) -> Iterator[Serving]:
    """Double the requests of a replica until memory or a limit stops that, and then close in."""
    room = pool.room(pool.service.input_len + pool.service.output_len)
    most = max(1, min(room, MAX_CONCURRENCY // plan.dp))
    good = 0
    bad = None
    while good < most and (bad is None or bad > max(good + 1, good * _CLOSE_ENOUGH)):
        requests = min(most, max(1, 2 * good)) if bad is None else (good + bad) // 2
        point = _point(plan, pool, requests * plan.dp)
        yield point
        if limits.excess(point) <= 1:
            good = requests
        else:
            bad = requests
