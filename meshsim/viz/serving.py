"""The points that a search for serving plans found."""

import textwrap
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from meshsim.errors import counted
from meshsim.inference import Ranking, Serving
from meshsim.inference.ranking import limits_of, service_of
from meshsim.viz.canvas import axes_for, describe, legend, nothing_to_draw
from meshsim.viz.colors import CATEGORIES, FAINT, INK, MUTED
from meshsim.viz.labels import short

_MARKERS = "osD^vPX"


def serving_front(ranking: Ranking, ax: Axes | None) -> Axes:
    points = [ranking.closest] if ranking.closest else list(ranking)
    if not points:
        return nothing_to_draw(ax, "There are no points.")
    best = [] if ranking.closest else list(ranking.front)
    ax = axes_for(ax, 10, 4.4)
    key: dict[str, Artist] = {}
    what = f"{counted(len(points), 'point')} within the limits" if best else "the closest miss"
    color = FAINT if best else INK
    key[what] = ax.scatter(*_places(points), s=12, color=color, gid="points", linewidths=0)
    if best:
        (line,) = ax.plot(*_places(best), color=INK, linewidth=1, gid="front")
        key["the front: none is better in both"] = line
    plans = dict.fromkeys(point.plan for point in best)
    for plan, color, marker in zip(plans, CATEGORIES, _MARKERS, strict=False):
        own = _places([point for point in best if point.plan == plan])
        sizes = (f"{a}={n}" for a in ("dp", "tp", "pp", "ep") if (n := getattr(plan, a)) > 1)
        (mark,) = ax.plot(*own, marker, color=color, markeredgecolor=INK)
        key[", ".join(sizes) or "one device"] = mark
    if floor := 1 / limits_of(ranking).tpot:
        key["the limit on tpot"] = ax.axvline(floor, c=MUTED, ls="--")
    legend(ax, key)
    ax.set_xlim(left=0)
    ax.set_ylim(bottom=0)
    describe(
        ax,
        textwrap.fill(short(str(service_of(ranking)), 160), 70),
        "Each point is a plan at one concurrency. More requests move it up and to the left.",
        "predicted tokens a second for each user",
        "predicted tokens a second for each GPU",
    )
    return ax


def _places(points: Sequence[Serving]) -> tuple[list[float], list[float]]:
    users = [point.tokens_per_second_per_user for point in points]
    return users, [point.tokens_per_second_per_gpu for point in points]
