"""A resharding plan, stage by stage."""

import math

from matplotlib.axes import Axes

from meshsim.arrays.resharding import ReshardPlan
from meshsim.arrays.resharding.plan import ReshardStep, array_label, stages_of
from meshsim.errors import counted
from meshsim.units import format_size, format_time
from meshsim.viz.blocks import MOST_BLOCKS, Blocks, spec_label
from meshsim.viz.canvas import as_diagram, axes_for, describe, require
from meshsim.viz.colors import INK, MUTED
from meshsim.viz.grids import axis_list, axis_sizes
from meshsim.viz.labels import Box, label_boxes, short
from meshsim.viz.sampling import GAP, GAP_NOTE

_ACROSS = 3
_MOST_BLOCKS_IN_ALL = 100  # past this, fewer are shown along each side
# A stage is one unit wide and high.
_ARROW = 0.7
_ROW_PITCH = 1.4
_BETWEEN_PANELS = 0.09


def reshard(plan: ReshardPlan, *, ax: Axes | None = None) -> Axes:
    """Draw the blocks at each stage of a plan, with what each step moves and costs.

    Args:
        plan: What `plan_reshard` returned.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> import meshsim as ms
        >>> x = ms.abstract((8, 8), "float32", ms.Mesh({"x": 4}), ms.P("x"))
        >>> reshard(ms.plan_reshard(x, ms.P(None, "x"))).get_title()
        'Resharding float32[8, 8] on x=4: 1 step, ...'
    """
    require(plan, ReshardPlan, "reshard")
    stages = [Blocks(*stage) for stage in stages_of(plan)]
    columns = min(len(stages), _ACROSS)
    rows = math.ceil(len(stages) / columns)
    left = 0.0 if rows == 1 else -_ARROW  # a later row starts with an arrow
    width = columns * (1 + _ARROW) - _ARROW - left
    ax = axes_for(ax, max(4.5, 2.25 * width), 0.8 + 2.7 * rows)
    as_diagram(ax, Box(left, -0.26, width, _ROW_PITCH * rows - 0.1))
    is_crowded = sum(min(blocks.count, MOST_BLOCKS**2) for blocks in stages) > _MOST_BLOCKS_IN_ALL
    most = MOST_BLOCKS - 2 if is_crowded else MOST_BLOCKS
    for index, blocks in enumerate(stages):
        x, y = index % columns * (1 + _ARROW), index // columns * _ROW_PITCH
        _draw_stage(ax, blocks, Box(x, y, 1, 1), most)
        held = f"up to {format_size(blocks.tiled.tile_bytes)} a device"
        wordings = [f"{spec_label(blocks.tiled.spec)}\n{held}", held]
        label_boxes(ax, [Box(x - 0.25, y - 0.26, 1.5, 0.24)], [wordings])
        if index:
            _draw_step(ax, plan.steps[index - 1], x - _ARROW, y)
    title = (
        f"Resharding {short(array_label(plan), 60)} on {axis_sizes(plan.source.mesh.shape)}: "
        f"{counted(len(plan.steps), 'step')}, predicted {format_time(plan.time)}"
    )
    note = "Each block has the ranks that hold it. Stripes are replicas, and + joins partial sums."
    if any(blocks.is_elided for blocks in stages):
        note += f" {GAP_NOTE}"
    describe(ax, title, note)
    return ax


def _draw_step(ax: Axes, step: ReshardStep, left: float, top: float) -> None:
    """An arrow, under what it does and over what it costs."""
    tail, head = (left + 0.06, top + 0.5), (left + _ARROW - 0.06, top + 0.5)
    ax.annotate("", head, tail, arrowprops={"arrowstyle": "-|>", "color": INK})
    what = f"{step.kind}\nover {axis_list(step.axes)}" if step.axes else step.kind
    label_boxes(ax, [Box(left, top + 0.2, _ARROW, 0.26)], [[what, step.kind]])
    cost = "local"
    if step.estimate:
        cost = f"moves {format_size(step.bytes_moved)}\npredicted {format_time(step.time)}"
    label_boxes(ax, [Box(left, top + 0.54, _ARROW, 0.26)], [[cost]], [MUTED])


def _draw_stage(ax: Axes, blocks: Blocks, area: Box, most: int) -> None:
    """Its panels go one under another."""
    panels = blocks.panels(3)
    filled = sum(panel != GAP for panel in panels)
    height = (area.height - _BETWEEN_PANELS * (filled - 1)) / filled
    y = area.y
    for panel, before in zip(panels, [None, *panels], strict=False):
        if panel == GAP:
            continue
        if before is not None:
            sign = blocks.sign_before(panel)
            between = Box(area.x, y - _BETWEEN_PANELS, area.width, _BETWEEN_PANELS)
            label_boxes(
                ax, [between], [[f"{sign} ⋯ {sign}" if before == GAP else sign]], fontsize=11
            )
        blocks.draw(ax, panel, area._replace(y=y, height=height), most // filled)
        y += height + _BETWEEN_PANELS
