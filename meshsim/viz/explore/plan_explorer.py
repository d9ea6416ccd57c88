"""A plan to pick on a search's front, and its timeline and memory."""

import copy
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from meshsim import inference, training
from meshsim.errors import FormatError
from meshsim.training.ranking import job_of
from meshsim.units import format_size, format_time
from meshsim.viz.canvas import require
from meshsim.viz.colors import INK
from meshsim.viz.explore.rendering import Backdrop, rendered
from meshsim.viz.explore.widget import Explorer, View, dropdown
from meshsim.viz.fronts import Prediction, front, places_of
from meshsim.viz.live_memory import memory
from meshsim.viz.timelines import timeline
from meshsim.workloads.traces import Trace

_PHASES = [("decode: one more token", "decode"), ("prefill: a batch of prompts", "prefill")]
# A step with more passes through a layer takes too long to follow a control, so it is drawn ahead.
_MOST_DRAWN_ON_DEMAND = 8192


class PlanExplorer(Explorer):
    """The front with the chosen plan ringed, above that plan's trace."""

    def __init__(self, ranking: training.Ranking | inference.Ranking) -> None:
        require(ranking, (training.Ranking, inference.Ranking), "explore.plans")
        self._predictions: list[Prediction] = (
            [ranking.closest] if ranking.closest else list(ranking.front)
        )
        if not self._predictions:
            raise FormatError("viz.explore.plans needs a plan to show, and this ranking is empty.")
        self._front = Backdrop(lambda: front(ranking))
        self._views: dict[tuple[object, ...], View] = {}
        options = [(_label(each), index) for index, each in enumerate(self._predictions)]
        controls = {"plan": dropdown("plan", options, 0, "56em")}
        if isinstance(ranking, inference.Ranking):
            controls["phase"] = dropdown("phase", _PHASES, "decode", "24em")
        super().__init__([controls])
        for index, each in enumerate(self._predictions):
            if isinstance(each, training.Step) and _layer_passes(each) > _MOST_DRAWN_ON_DEMAND:
                self._view_of(index)

    def _view(self) -> View:
        return self._view_of(*(control.value for control in self.controls.values()))

    def _view_of(self, *choice: Any) -> View:
        if choice not in self._views:
            self._views[choice] = self._draw(*choice)
        return self._views[choice]

    def _draw(self, plan: int, phase: str = "") -> View:
        chosen = copy.copy(self._predictions[plan])  # or the ranking would keep each large trace
        if isinstance(chosen, training.Step):
            trace = chosen.trace
        else:
            trace = chosen.decode if phase == "decode" else chosen.prefill
        ring = self._front.ax.plot(
            *places_of([chosen]), "o", color=INK, fillstyle="none", ms=15, mew=2, clip_on=False
        )
        return View(_summary(chosen), [self._front.under(ring), rendered(lambda: _plot(trace))])


def _layer_passes(step: training.Step) -> int:
    job = job_of(step)
    return job.microbatches(step.plan) * job.model.layers


def _plot(trace: Trace) -> Axes:
    """The timeline above the memory. Fixed margins save time, and keep both from jumping."""
    figure = Figure((10, 6.4))
    timeline(trace, ax=figure.add_axes((0.15, 0.53, 0.64, 0.42)))
    ax = memory(trace, ax=figure.add_axes((0.15, 0.11, 0.64, 0.21)))
    ax.set_xlim(figure.axes[0].get_xlim())
    return ax


def _label(each: Prediction) -> str:
    if isinstance(each, training.Step):
        return f"{format_time(each.time)}, {format_size(each.memory.total)}: {each.plan}"
    return (
        f"{each.tokens_per_second_per_gpu:,.0f} tokens/s a GPU, "
        f"{each.tokens_per_second_per_user:,.0f} a user: {each.concurrency:,} at once, {each.plan}"
    )


def _summary(each: Prediction) -> str:
    if isinstance(each, training.Step):
        speed = f"A step takes a predicted {format_time(each.time)}, at an MFU of {each.mfu:.1%}."
    else:
        speed = (
            f"The first token takes a predicted {format_time(each.ttft)}, and each later one "
            f"{format_time(each.tpot)}. Decoding is limited by {each.bound}."
        )
    held = f"{format_size(each.memory.total)} of {format_size(each.capacity)}"
    return f"{speed} The fullest device needs {held}{'' if each.fits else ': it does not fit'}."
