"""One step of a schedule, with a row for each rank and a column for each chunk."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.patches import FancyArrowPatch, Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from meshsim.schedules import Schedule
from meshsim.schedules.collectives import REDUCING
from meshsim.topology.network import Ints
from meshsim.viz.canvas import colorbar, fill, legend, outline
from meshsim.viz.chunk_states import ChunkState, play
from meshsim.viz.colors import AMOUNT, DEVICES, EMPTY, INK, device_color, ink_on
from meshsim.viz.labels import Box, label_boxes
from meshsim.viz.sampling import run_length, spread

_MOST_DETAILED = 16  # ranks, and chunks
_MOST_SAMPLED = 64
_MOST_ARROWS = 16
_MARGIN = 0.07  # around a slot, as a share of it


class Panels(ABC):
    """A way to draw the states of one schedule."""

    is_detailed: bool
    inches: tuple[float, float]
    note: str

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.reduces = schedule.collective in (*REDUCING, "barrier")
        self.ranks = np.arange(schedule.ranks)[:, None]
        self.merged = run_length(schedule.ranks, _MOST_SAMPLED)
        ranks = self.ranks[:: self.merged, 0]
        width = schedule.chunks + schedule.scratch
        switches = np.arange(0, schedule.switches, run_length(schedule.switches, 4))
        self.rows = np.append(ranks, schedule.ranks + switches)  # the first of each row
        self.columns = spread(width, _MOST_SAMPLED)
        if len(ranks) < schedule.ranks and width % schedule.ranks == 0:
            self.columns = ranks * (width // schedule.ranks)  # so that own parts are in the sample

    @abstractmethod
    def states(self, steps: Sequence[int]) -> Iterator[ChunkState]: ...

    @abstractmethod
    def draw(self, ax: Axes, state: ChunkState, area: Box) -> None: ...

    @abstractmethod
    def add_key(self, ax: Axes) -> None: ...

    def heading(self, state: ChunkState) -> list[str]:
        """Its wordings, from long to short."""
        if not state.step:
            return ["at the start", "start"]
        after = f"after step {state.step:,}"
        if verbs := ["reduce" if each else "copy" for each in np.unique(state.sent.reduce)]:
            after += f": {' and '.join(verbs)}"
        return [after, f"step {state.step:,}"]

    def ticks(self) -> tuple[dict[float, str], dict[float, str]]:
        """The names of rows and of columns, by their place in a panel from 0 to 1."""
        rows = _ticks(self.rows, self.schedule.ranks, "sw")
        return rows, _ticks(self.columns, self.schedule.chunks, "s")

    def about_the_extras(self) -> list[str]:
        notes = []
        if self.schedule.switches:
            notes.append("The last rows, sw, are switches.")
        if self.schedule.scratch:
            notes.append("Chunks s are scratch.")
        return notes


def _ticks(shown: Ints, ordinary: int, prefix: str) -> dict[float, str]:
    """Those past the `ordinary` ones count from 0 again, after a prefix."""
    named = range(len(shown)) if len(shown) <= _MOST_DETAILED else (0, len(shown) // 2)
    ticks = {}
    for i in named:
        name = str(shown[i]) if shown[i] < ordinary else f"{prefix}{shown[i] - ordinary}"
        ticks[(i + 0.5) / len(shown)] = name
    return ticks


class _SlotPanels(Panels):
    """Each slot has the colours of the ranks whose data is in it."""

    is_detailed = True

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        self.inches = min(2.5, 0.9 + 0.2 * len(self.columns)), 0.6 + 0.14 * len(self.rows)
        self._changes_places = schedule.collective == "all_to_all"
        stripes = "A chunk has a stripe for each rank whose data has been reduced into it."
        colors = "A chunk has the colour of the rank that it came from"
        colors += ", and the number that it had there." if self._changes_places else "."
        notes = [stripes if self.reduces else colors, "Outlined chunks have just arrived."]
        self.note = " ".join(notes + self.about_the_extras())

    def states(self, steps: Sequence[int]) -> Iterator[ChunkState]:
        """A slot has a bit for each rank in it and, above those, its chunk's first number."""
        first = 1 << self.ranks | np.arange(self.schedule.chunks) << _MOST_DETAILED
        return play(self.schedule, first, np.bitwise_or, steps, self.columns)

    def draw(self, ax: Axes, state: ChunkState, area: Box) -> None:
        ranks = self.schedule.ranks
        slots = {place: self._slot(area, *place) for place in np.ndindex(state.slots.shape)}
        stripes: list[Box] = []
        colors: list[str] = []
        numbered = []
        for place, box in slots.items():
            held = int(state.slots[place])
            for rank in (rank for rank in range(ranks) if held >> rank & 1):
                width = box.width / ranks
                stripe = box._replace(x=box.x + rank * width, width=width)
                stripes.append(stripe if self.reduces or (held % 2**ranks).bit_count() > 1 else box)
                colors.append(device_color(rank))
            if held and self._changes_places:
                numbered.append((box, str(held >> _MOST_DETAILED), ink_on(colors[-1])))
        fill(ax, list(slots.values()), EMPTY, "slots")
        fill(ax, stripes, colors, "data")
        if numbered:
            boxes, numbers, inks = zip(*numbered, strict=True)
            label_boxes(ax, boxes, [[number] for number in numbers], inks, fontsize=8)
        sent = state.sent
        starts = list(zip(sent.src.tolist(), sent.chunk.tolist(), strict=True))
        ends = list(zip(sent.dst.tolist(), sent.into.tolist(), strict=True))
        outline(ax, [slots[end] for end in dict.fromkeys(ends)], "arrived", 1.1)
        if len(ends) <= _MOST_ARROWS and not self._changes_places:
            for start, end in zip(starts, ends, strict=True):
                _arrow(ax, slots[start], slots[end])

    def _slot(self, area: Box, row: int, column: int) -> Box:
        width, height = area.width / len(self.columns), area.height / len(self.rows)
        x, y = area.x + (column + _MARGIN) * width, area.y + (row + _MARGIN) * height
        return Box(x, y, (1 - 2 * _MARGIN) * width, (1 - 2 * _MARGIN) * height)

    def add_key(self, ax: Axes) -> None:
        key = {str(rank): Patch(color=device_color(rank)) for rank in range(self.schedule.ranks)}
        style = {"handlelength": 1, "columnspacing": 0.8, "ncols": 1 if len(key) <= 8 else 2}
        legend(ax, key, title="data of\nrank", title_fontsize=8.5, **style)


def _arrow(ax: Axes, start: Box, end: Box) -> None:
    arrow = FancyArrowPatch(start.centre, end.centre, arrowstyle="-|>", shrinkA=0, shrinkB=0)
    halo = [withStroke(linewidth=2.4, foreground="white")]
    arrow.set(color=INK, linewidth=0.9, mutation_scale=8, path_effects=halo, zorder=4, gid="sent")
    ax.add_artist(arrow).set_in_layout(False)


class _ShadedPanels(Panels):
    """A slot is a dot, shaded by how many ranks are reduced into it, or by where it came from."""

    is_detailed = False
    inches = (1.9, 1.6)

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule)
        if self.reduces:
            shades = AMOUNT
            self._norm = Normalize(1, schedule.ranks)
        elif schedule.ranks <= len(DEVICES):
            shades = ListedColormap(DEVICES[: schedule.ranks])
            self._norm = Normalize(-0.5, schedule.ranks - 0.5)
        else:
            shades = ListedColormap(colormaps["viridis"](range(256)))
            self._norm = Normalize(0, schedule.ranks - 1)
        self._shades = shades.with_extremes(bad=EMPTY)
        notes = [] if self.reduces else ["Grey is empty."]
        if self.merged > 1:
            notes.append(f"A row is the mean of {self.merged:,} ranks, pale if some are empty.")
        if len(self.columns) < schedule.chunks:
            notes.append(f"The columns are an even sample of the {schedule.chunks:,} chunks.")
        self.note = " ".join(notes + self.about_the_extras())

    def states(self, steps: Sequence[int]) -> Iterator[ChunkState]:
        """A slot has the number of ranks in it, or else the rank that it came from, plus 1."""
        if self.reduces:
            return play(self.schedule, np.ones_like(self.ranks), np.add, steps, self.columns)
        return play(self.schedule, self.ranks + 1, np.maximum, steps, self.columns)

    def draw(self, ax: Axes, state: ChunkState, area: Box) -> None:
        total = np.add.reduceat(state.slots, self.rows, dtype=float)
        holders = np.add.reduceat(state.slots > 0, self.rows, dtype=float)
        share = holders / np.diff(self.rows, append=len(state.slots))[:, None]
        ax.imshow(
            np.ma.masked_array(total / np.maximum(holders, 1) - (not self.reduces), holders == 0),
            self._shades,
            self._norm,
            alpha=np.where(holders, 0.25 + 0.75 * share, 1),
            aspect="auto",
            interpolation="nearest",
            extent=(area.x, area.x + area.width, area.y + area.height, area.y),
        )

    def add_key(self, ax: Axes) -> None:
        what = "ranks reduced into the chunk" if self.reduces else "rank that the chunk came from"
        bar = colorbar(ax, ScalarMappable(self._norm, self._shades), what)
        bar.ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def panels_of(schedule: Schedule) -> Panels:
    size = max(schedule.ranks, schedule.chunks + schedule.scratch)
    is_small = size <= _MOST_DETAILED and schedule.switches <= 4
    return _SlotPanels(schedule) if is_small else _ShadedPanels(schedule)
