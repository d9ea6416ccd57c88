"""What a trace says of a recorded training script, from the names that its operations carry."""

from typing import NamedTuple

import numpy as np

from meshsim.errors import counted
from meshsim.support.tables import text_table
from meshsim.topology.network import Ints
from meshsim.units import format_time
from meshsim.workloads.actions import Compute
from meshsim.workloads.activity import Activities

HOST_STREAM = "host"
STEP_END = "optimizer.step"  # the name of the mark at which a step ends
NO_MODEL = " (no model)"  # ends the name of an operator that is priced by its bytes alone


class SteadyStep(NamedTuple):
    """The median step, not counting the first unless it is the only one. Times are predicted."""

    time: float
    exposed_communication: float
    steps: int  # how many there were in all


def has_operators(activities: Activities) -> bool:
    """Whether a host issued the work, operator by operator."""
    priced = activities.run.priced
    texts = priced.program.texts
    return HOST_STREAM in texts and texts.index(HOST_STREAM) in priced.rows.stream


def _names(activities: Activities, tasks: Ints) -> Ints:
    return activities.run.priced.rows.name[activities.run.row[tasks]]


def steady_step(activities: Activities) -> SteadyStep | None:
    """A step ends when the last rank has stepped."""
    run = activities.run
    texts = activities.run.priced.program.texts
    if STEP_END not in texts:
        return None
    by_kind = map(run.tasks_of, range(run.priced.symmetry.kinds))
    marks = [run.end[t[_names(activities, t) == texts.index(STEP_END)]] for t in by_kind]
    if not (count := min((len(each) for each in marks if len(each)), default=0)):
        return None
    ends = np.max([each[:count] for each in marks if len(each)], axis=0).tolist()
    windows = list(zip([0.0, *ends], ends, strict=False))[count > 1 :]
    # Of two in the middle take the shorter, since warming up and evaluating only add time.
    start, end = sorted(windows, key=lambda each: each[1] - each[0])[(len(windows) - 1) // 2]
    return SteadyStep(end - start, activities.exposed_communication((start, end)), count)


def steady_step_lines(activities: Activities) -> list[str]:
    if not (step := steady_step(activities)):
        return []
    which = f"A steady step, of {counted(step.steps, 'step')},"
    return [
        f"{which if step.steps > 1 else 'The only step, with all that came before it,'} takes a "
        f"predicted {format_time(step.time)}, with {format_time(step.exposed_communication)} of "
        "exposed communication."
    ]


def unmodelled_lines(activities: Activities) -> list[str]:
    """Operators with no model, and their share of the compute of a rank that runs them."""
    run = activities.run
    texts = activities.run.priced.program.texts
    if not any(text.endswith(NO_MODEL) for text in texts):
        return []
    rows: dict[str, tuple[float, int]] = {}
    for kind in dict.fromkeys([activities.last_kind, *range(run.priced.symmetry.kinds)]):
        tasks = run.tasks_of(kind)
        tasks = tasks[run.priced.rows_that(Compute)[run.row[tasks]]]
        names = _names(activities, tasks)
        seconds = run.priced.costs.seconds[run.job[tasks]]
        shares = np.bincount(names, seconds) / (seconds.sum() or np.nan)
        for name, calls in zip(*np.unique(names, return_counts=True), strict=True):
            if texts[name].endswith(NO_MODEL):
                rows.setdefault(texts[name].removesuffix(NO_MODEL), (shares[name], calls))
    ordered = sorted(rows.items(), key=lambda row: -row[1][0])
    cells = [
        (name, f"{calls:,}", f"{share:.1%}".replace("nan%", "unknown"))
        for name, (share, calls) in ordered
    ]
    table = text_table(("operator", "calls", "share of compute time"), cells, "<>>")
    headline = "These operators have no model, and are priced by their memory traffic:"
    return [headline, *(f"  {line}" for line in table.splitlines())]
