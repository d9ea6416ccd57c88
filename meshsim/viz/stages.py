"""A resharding plan, stage by stage."""

import math

from matplotlib.axes import Axes

from meshsim.arrays.resharding import ReshardPlan
from meshsim.arrays.resharding.plan import array_label, stages_of
from meshsim.errors import counted
from meshsim.units import format_size, format_time
from meshsim.viz.blocks import MOST_BLOCKS, Blocks, spec_label
from meshsim.viz.canvas import as_diagram, axes_for, describe, require
from meshsim.viz.colors import INK, MUTED
from meshsim.viz.grids import axis_list, axis_sizes
from meshsim.viz.labels import Box, label_boxes, short
from meshsim.viz.summaries import GAP, GAP_NOTE


def reshard(plan: ReshardPlan, *, ax: Axes | None = None) -> Axes:
    """Draw the blocks at each stage of a plan, with what each step moves and costs.

    >>> import meshsim as ms
    >>> x = ms.abstract((8, 8), "float32", ms.Mesh({"x": 4}), ms.P("x"))
    >>> reshard(ms.plan_reshard(x, ms.P(None, "x"))).get_title()
    'Resharding float32[8, 8] on x=4: 1 step, ...'
    """
    require(plan, ReshardPlan, "reshard")
    stages = [Blocks(*stage) for stage in stages_of(plan)]
    columns = min(len(stages), 3)
    rows, pitch, arrow = math.ceil(len(stages) / columns), 1.4, 0.7
    first = 0.0 if rows == 1 else -arrow  # a later row starts with an arrow
    width = columns * (1 + arrow) - arrow - first
    ax = axes_for(ax, max(4.5, 2.25 * width), 0.8 + 2.7 * rows)
    as_diagram(ax, Box(first, -0.26, width, pitch * rows - 0.1))
    for index, blocks in enumerate(stages):
        x, y = index % columns * (1 + arrow), index // columns * pitch
        _draw_stage(ax, blocks, Box(x, y, 1, 1))
        spec, held = blocks.tiled.spec, f"up to {format_size(blocks.tiled.tile_bytes)} a device"
        wordings = [f"{spec_label(spec)}\n{held}", held]
        label_boxes(ax, [Box(x - 0.25, y - 0.26, 1.5, 0.24)], [wordings])
        if index:
            step, left = plan.steps[index - 1], x - arrow
            ax.annotate(
                "",
                (x - 0.06, y + 0.5),
                (left + 0.06, y + 0.5),
                arrowprops={"arrowstyle": "-|>", "color": INK},
            )
            cost = f"moves {format_size(step.bytes_moved)}\npredicted {format_time(step.time)}"
            what = step.kind + f"\nover {axis_list(step.axes)}" * bool(step.axes)
            label_boxes(ax, [Box(left, y + 0.2, arrow, 0.26)], [[what, step.kind]])
            label_boxes(
                ax,
                [Box(left, y + 0.54, arrow, 0.26)],
                [[cost if step.estimate else "local"]],
                [MUTED],
            )
    title = (
        f"Resharding {short(array_label(plan), 60)} on {axis_sizes(plan.source.mesh.shape)}: "
        f"{counted(len(plan.steps), 'step')}, predicted {format_time(plan.time)}"
    )
    note = "Each block has the ranks that hold it. Stripes are replicas, and + joins partial sums. "
    describe(ax, title, note + GAP_NOTE * any(blocks.is_elided for blocks in stages))
    return ax


def _draw_stage(ax: Axes, blocks: Blocks, area: Box) -> None:
    """Its panels go one under another."""
    panels, between = blocks.panels(3), 0.09
    filled = sum(panel != GAP for panel in panels)
    height, y = (area.height - between * (filled - 1)) / filled, area.y
    for panel, before in zip(panels, [None, *panels], strict=False):
        if panel == GAP:
            continue
        if before is not None:
            sign = blocks.sign_before(panel)
            text = f"{sign} ⋯ {sign}" if before == GAP else sign
            label_boxes(ax, [Box(area.x, y - between, area.width, between)], [[text]], fontsize=11)
        blocks.draw(ax, panel, area._replace(y=y, height=height), MOST_BLOCKS // filled)
        y += height + between
