"""An algorithm to choose and step through, and a size to slide."""

import contextlib
import functools

from matplotlib.axes import Axes

from meshsim.cost.estimates import Estimate, cheapest
from meshsim.cost.placement import place
from meshsim.errors import MeshsimError, ScheduleError, counted, unknown
from meshsim.schedules import Schedule
from meshsim.schedules.goal import Goal
from meshsim.schedules.registry import algorithms
from meshsim.sharding.mesh import Axis, Mesh
from meshsim.topology import Topology
from meshsim.units import Quantity, format_size, format_time, parse_size
from meshsim.viz import schedules
from meshsim.viz.canvas import axes_for, nothing_to_draw
from meshsim.viz.colors import INK
from meshsim.viz.curves import time_by_size
from meshsim.viz.explore.rendering import Backdrop, rendered
from meshsim.viz.explore.widget import Explorer, View, counter, dropdown, slider
from meshsim.viz.labels import FONT_SIZE, PLAIN, WHITE_BACKING, short
from meshsim.viz.scales import sizes_across

_SIZES = [2**power for power in range(10, 31)]
_HEIGHT = 4.2  # inches


class AlgorithmExplorer(Explorer):
    """One step of the chosen algorithm, beside its place among the curves of time against size."""

    def __init__(
        self,
        collective: str,
        on: Topology | Mesh,
        axis: Axis | None,
        algorithm: str | Schedule,
        nbytes: Quantity,
    ) -> None:
        self._placement = place(on, axis)
        self._goal = Goal.checked(collective, self._placement.ranks, 0, None)
        self._algorithms: dict[str, str | Schedule] = {
            name: name for name in ["auto", *algorithms(collective)]
        }
        if isinstance(algorithm, Schedule):
            name = f"{short(algorithm.algorithm)} (yours)"
            self._algorithms[name] = algorithm
        elif isinstance(algorithm, str) and algorithm in self._algorithms:
            name = algorithm
        else:
            raise ScheduleError(unknown("algorithm", algorithm, self._algorithms))
        nbytes = parse_size(nbytes)
        sizes = sorted({*_SIZES, nbytes})
        self._sizes = sizes_across(sizes)
        self._curves = Backdrop(lambda: self._draw_curves(on, axis))
        self._one_step = functools.lru_cache(_one_step)  # sliding the size does not redraw it
        controls = {
            "algorithm": dropdown("algorithm", [(n, n) for n in self._algorithms], name, "22em"),
            "step": counter("step"),
            "nbytes": slider("size", [(format_size(size), size) for size in sizes], nbytes),
        }
        controls["step"].value = 1
        super().__init__([controls], side_by_side=True)

    def _estimate(self, algorithm: str | Schedule, nbytes: int) -> Estimate:
        return cheapest(self._goal, nbytes, self._placement, algorithm)

    def _draw_curves(self, on: Topology | Mesh, axis: Axis | None) -> Axes:
        """The best algorithms' curves, with room for that of any other."""
        ax = axes_for(None, 7, _HEIGHT)
        ends = self._sizes[0], self._sizes[-1]
        for algorithm in self._algorithms.values():
            with contextlib.suppress(MeshsimError):  # it is explained when it is chosen
                ax.update_datalim([(size, self._estimate(algorithm, size).time) for size in ends])
        return time_by_size(self._goal.collective, on, axis, sizes=ends, ax=ax)

    def _view(self) -> View:
        algorithm = self._algorithms[self.controls["algorithm"].value]
        nbytes = self.controls["nbytes"].value
        estimate = self._estimate(algorithm, nbytes)
        drawn = self._placement.schedule(
            self._goal, estimate.algorithm if algorithm == "auto" else algorithm
        )
        step = self.controls["step"]
        step.max = drawn.steps
        pictures = [self._one_step(drawn, step.value), self._marked_curves(algorithm, nbytes)]
        return View(_summary(estimate, drawn), pictures)

    def _marked_curves(self, algorithm: str | Schedule, nbytes: int) -> bytes:
        ax, estimate = self._curves.ax, self._estimate(algorithm, nbytes)
        times = [self._estimate(algorithm, size).time for size in self._sizes]
        point = max(1, nbytes), estimate.time
        is_on_the_left = nbytes**2 < self._sizes[0] * self._sizes[-1]
        curve = ax.plot(self._sizes, times, color=INK, linewidth=5, alpha=0.25)
        dot = ax.plot(*point, "o", color=INK)
        label = ax.annotate(
            f"{short(estimate.algorithm)}: {format_time(estimate.time)}",
            point,
            (4 if is_on_the_left else -4, 9),
            textcoords="offset points",
            ha="left" if is_on_the_left else "right",
            fontsize=FONT_SIZE,
            bbox=WHITE_BACKING,
            **PLAIN,
        )
        return self._curves.under([*curve, *dot, label])


def _one_step(schedule: Schedule, step: int) -> bytes:
    def plot() -> Axes:
        ax = axes_for(None, 4.8, _HEIGHT)
        try:
            return schedules.schedule(schedule, [step], ax=ax)
        except ScheduleError as error:  # it is too large to draw, but still has a time
            return nothing_to_draw(ax, str(error))

    return rendered(plot)


def _summary(estimate: Estimate, drawn: Schedule) -> str:
    text = (
        f"{estimate.collective} of {format_size(estimate.nbytes)} by {short(estimate.algorithm)} "
        f"takes a predicted {format_time(estimate.time)}: "
        f"{format_time(estimate.latency_term)} of latency, and "
        f"{format_time(estimate.bandwidth_term)} for the bytes. "
        f"No algorithm can beat {format_time(estimate.lower_bound)}."
    )
    if (priced := estimate.schedule.chunks) != drawn.chunks:
        text += f" It is drawn in {counted(drawn.chunks, 'chunk')}, and priced in {priced:,}."
    return text
