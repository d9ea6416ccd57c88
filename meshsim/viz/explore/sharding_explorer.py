"""Two specs to change, and the plan from one to the other."""

import itertools
from typing import Any

from numpy.typing import DTypeLike

from meshsim.arrays.create import abstract
from meshsim.arrays.resharding import plan_reshard
from meshsim.sharding import Mesh, PartitionSpec
from meshsim.sharding.named_sharding import Shape
from meshsim.sharding.spec import axes_of
from meshsim.units import format_size, format_time
from meshsim.viz.blocks import spec_label
from meshsim.viz.canvas import require
from meshsim.viz.explore.rendering import rendered
from meshsim.viz.explore.widget import Explorer, View, dropdown
from meshsim.viz.grids import axis_list
from meshsim.viz.reshard_plans import reshard

AxisNames = tuple[str, ...]

_MOST_AXES_IN_ANY_ORDER = 4  # with more, a list offers one or two axes at a time


class ShardingExplorer(Explorer):
    """A row of lists for each spec: one for each dimension, and one for partial sums."""

    def __init__(
        self,
        shape: Shape,
        mesh: Mesh,
        source: PartitionSpec | None,
        target: PartitionSpec | None,
        dtype: DTypeLike,
    ) -> None:
        require(mesh, Mesh, "explore.sharding")
        self._whole = abstract(shape, dtype, mesh, PartitionSpec())
        if source is None:
            source = PartitionSpec(*mesh.axis_names[: self._whole.ndim])
        if target is None:
            target = PartitionSpec()
        super().__init__([self._row("from", source), self._row("to", target)])

    def _row(self, end: str, spec: PartitionSpec) -> dict[str, Any]:
        whole = self._whole
        spec = abstract(whole.shape, whole.dtype, whole.mesh, spec).spec
        names = whole.mesh.axis_names
        counts = range(len(names) + 1 if len(names) <= _MOST_AXES_IN_ANY_ORDER else 3)
        orders = [axes for count in counts for axes in itertools.permutations(names, count)]
        subsets = [axes for count in counts for axes in itertools.combinations(names, count)]
        row = {}
        for dim in range(whole.ndim):
            axes = axes_of(spec[dim]) if dim < len(spec) else ()
            label = f"{end}: dim 0" if dim == 0 else f"dim {dim}"
            row[f"{end} {dim}"] = _axes_dropdown(label, orders, axes)
        unreduced = tuple(name for name in names if name in spec.unreduced)
        row[f"{end} unreduced"] = _axes_dropdown("unreduced", subsets, unreduced)
        return row

    def _spec(self, end: str) -> PartitionSpec:
        entries = [self.controls[f"{end} {dim}"].value for dim in range(self._whole.ndim)]
        return PartitionSpec(*entries, unreduced=set(self.controls[f"{end} unreduced"].value))

    def _view(self) -> View:
        source, target = self._spec("from"), self._spec("to")
        array = abstract(self._whole.shape, self._whole.dtype, self._whole.mesh, source)
        plan = plan_reshard(array, target)
        text = (
            f"{spec_label(source)} to {spec_label(target)} moves {format_size(plan.bytes_moved)}, "
            f"in a predicted {format_time(plan.time)}. "
            f"A device holds at most {format_size(plan.peak_bytes)} at any stage."
        )
        return View(text, [rendered(lambda: reshard(plan))])


def _axes_dropdown(label: str, offered: list[AxisNames], chosen: AxisNames) -> Any:
    options = [(axis_list(axes) or "None", axes) for axes in dict.fromkeys([*offered, chosen])]
    return dropdown(label, options, chosen, "16em")
