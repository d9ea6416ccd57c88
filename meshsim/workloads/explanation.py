"""A run in words: where its time goes, the links that limit it, and what would help most."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from meshsim.compute.estimates import basis
from meshsim.cost.estimates import basis_lines
from meshsim.errors import name_ranks
from meshsim.support.tables import text_table
from meshsim.topology import DeviceType
from meshsim.topology.parts import router_of
from meshsim.units import format_time
from meshsim.workloads.actions import AtPeak, Communicate, Compute
from meshsim.workloads.activity import COMPUTE, HOST, Activities
from meshsim.workloads.engine import Run
from meshsim.workloads.traffic import link_uses

_MOST_ROWS = 8
_MOST_LINKS = 4
_WORTH_SAYING = 0.001  # of the time


class Section(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    align: str

    def __str__(self) -> str:
        table = text_table(self.header, self.rows, self.align).splitlines()
        return "\n".join([f"{self.title}:", *(f"  {line}" for line in table)])


def sections(activities: Activities) -> list[Section]:
    """Those that have something to say."""
    found = [_spending(activities), _path(activities), _links(activities.run)]
    # A measured collective lasts as long as it waited, so it cannot be played again.
    found += [] if activities.run.priced.hardware.is_measured else [what_would_help(activities)]
    return [section for section in found if section.rows]


def bases(activities: Activities) -> list[str]:
    """What the predictions rest on, each said once."""
    estimates = (activities.estimate(row) for row, _ in activities.transfer_rows())
    lines = [*activities.run.priced.program.notes, *basis_lines(filter(None, estimates))]
    by_device: dict[str, dict[str, None]] = {}
    for action, device in activities.run.priced.kernels:
        by_device.setdefault(device.name, {}).update(dict.fromkeys(_kernel_bases(action, device)))
    return lines + [f"Kernels on {name}: {'; '.join(each)}." for name, each in by_device.items()]


def _kernel_bases(action: Compute, device: DeviceType) -> list[str]:
    lacks = [
        f"{device.name} lists no {figure}, so {work} is free"
        for known, figure, work in (
            (device.flops or not action.flops, "FLOP/s", "arithmetic"),
            (device.memory_bandwidth, "memory bandwidth", "memory traffic"),
        )
        if action.optional and not known
    ]
    phrases = (
        "FLOPs at the peak rate, not validated" if isinstance(k, AtPeak) else basis(k, device)
        for k in action.kernels
    )
    return lacks or [part for phrase in phrases for part in phrase.split("; ")]


def _shares(seconds: Counter[str], time: float) -> list[tuple[str, ...]]:
    ranked = [(what, spent) for what, spent in seconds.most_common() if spent > 1e-9 * time]
    if rest := ranked[_MOST_ROWS:]:
        ranked[_MOST_ROWS:] = [(f"{len(rest):,} more", sum(spent for _, spent in rest))]
    return [(what, format_time(spent), f"{spent / time:.1%}") for what, spent in ranked]


def _spending(activities: Activities) -> Section:
    run = activities.run
    kind = activities.last_kind
    spent, lost = activities.spending(kind)
    seconds = Counter(
        {f"{what}, exposed" if what in lost else what: s for what, s in spent.items()}
    )
    seconds.update({f"{COMPUTE} slowed by communication": sum(lost.values())})
    ranks = name_ranks(run.priced.hardware.devices[run.priced.symmetry.kind_of == kind].tolist())
    title = f"Where the time goes, on {ranks} (the last to end)"
    return Section(
        title, ("spent on", run.priced.hardware.times, "share"), _shares(seconds, run.time), "<>>"
    )


def _path(activities: Activities) -> Section:
    run = activities.run
    tasks = activities.critical_tasks()
    by_row = np.bincount(activities.like[run.row[tasks]], run.end[tasks] - run.start[tasks])
    seconds = Counter[str]()
    for row in np.flatnonzero(by_row).tolist():
        seconds.update({run.name(row): by_row[row]})
    header = ("operation", run.priced.hardware.times, "share")
    return Section("The critical path", header, _shares(seconds, run.time), "<>>")


def _links(run: Run) -> Section:
    """The busiest of each kind, with those that are as busy."""
    uses = link_uses(run)
    rows: list[tuple[str, ...]] = []
    for kind in list(dict.fromkeys(use.link.kind for use in uses))[:_MOST_LINKS]:
        busiest, *_ = same = [use for use in uses if use.link.kind == kind]
        alike = sum(use.alike for use in same if use.seconds > busiest.seconds * (1 - 1e-6))
        share = f"{busiest.seconds / run.time:.1%}"
        rows.append((str(busiest.link), f"{alike:,}", format_time(busiest.seconds), share))
    return Section(
        "The busiest links", ("link", "links as busy", "full for", "share"), rows, "<>>>"
    )


def what_would_help(activities: Activities) -> Section:
    """Play the run again with one thing changed. Collectives keep their algorithms."""
    run = activities.run
    priced = run.priced
    costs = run.priced.costs
    times = {}
    for change, changed_rows, factor in (
        ("compute twice as fast", priced.rows_that(Compute), 0.5),
        (
            "no latency or start-up in communication",
            priced.rows_that(Communicate) & ~priced.keeps_time,
            0.0,
        ),
        ("measured transfers twice as fast", priced.keeps_time, 0.5),
        ("measured transfers that take no time", priced.keeps_time, 0.0),
        ("no time on the host", activities.delays_for(HOST), 0.0),
    ):
        if costs.seconds[jobs := changed_rows[priced.job_row]].any():
            seconds = np.where(jobs, costs.seconds * factor, costs.seconds)
            times[change] = Run(priced, costs._replace(seconds=seconds)).time
    routers = [(router_of(topology), bundle) for topology, bundle in priced.links.examples]
    kinds = np.array([router.network.kind_names[router.kind[b]] for router, b in routers], object)
    # A NIC is no faster than the slot that feeds it, so the two are changed together.
    kinds[np.isin(kinds, ["pcie"]) & ("network" in kinds.tolist())] = "network"
    for kind in dict.fromkeys(kinds):
        times[f"twice the {kind} bandwidth"] = Run(priced, None, 1.0 + (kinds == kind)).time
    rows: list[tuple[str, ...]] = [
        (change, format_time(time), f"{1 - time / run.time:.1%}")
        for change, time in sorted(times.items(), key=lambda each: each[1])
        if time < run.time * (1 - _WORTH_SAYING)
    ]
    return Section("What would help most", ("with", "predicted", "saves"), rows, "<>>")
