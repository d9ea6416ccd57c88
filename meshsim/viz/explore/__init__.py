"""Plots with controls, for notebooks. They need ipywidgets, from the extra `notebooks`.

Each function returns a widget. Its `controls` are ipywidgets by name, whose `value` a program can
set. Its `text` is the line above its `pictures`, or else why the choice is invalid. Where there is
no kernel, it displays as a still picture.
"""

import importlib.util
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from meshsim import inference, training
from meshsim.schedules import Schedule
from meshsim.sharding import Mesh, PartitionSpec
from meshsim.sharding.mesh import Axis
from meshsim.sharding.named_sharding import Shape
from meshsim.topology import Topology
from meshsim.units import Quantity

if TYPE_CHECKING:
    from meshsim.viz.explore.widget import Explorer

__all__ = ["algorithms", "plans", "sharding"]


def sharding(
    shape: Shape,
    mesh: Mesh,
    *,
    source: PartitionSpec | None = None,
    target: PartitionSpec | None = None,
    dtype: DTypeLike = "float32",
) -> "Explorer":
    """Change an array's spec, and see its blocks and the cost of getting there.

    Args:
        shape: The array's shape. It holds no data, so any size will do.
        mesh: The devices that hold it.
        source: The spec to start from. By default, each axis in turn cuts a dimension.
        target: The spec to reach. By default, every device gets the whole array.
        dtype: The array's dtype, which sets how many bytes move.

    Returns:
        A widget with the controls "from 0" and "to 0", and so on for each dimension, and "from
        unreduced" and "to unreduced". The value of each is a tuple of axis names.

    Raises:
        ShardingError: If the shape or a spec does not suit the mesh.
        ImportError: If ipywidgets is not installed.

    Example:
        >>> explorer = sharding((1024, 1024), Mesh({"x": 4}))
        >>> explorer.controls["to 1"].value = ("x",)
        >>> explorer.text
        "P('x', None) to P(None, 'x') moves 3 MiB, in a predicted ..."
    """
    _require_ipywidgets()
    from meshsim.viz.explore.sharding_explorer import ShardingExplorer

    return ShardingExplorer(shape, mesh, source, target, dtype)


def algorithms(
    collective: str,
    on: Topology | Mesh,
    axis: Axis | None = None,
    *,
    algorithm: str | Schedule = "auto",
    nbytes: Quantity = "1MiB",
) -> "Explorer":
    """Choose an algorithm, step through it, and slide the size to see its predicted time.

    Args:
        collective: Its name, such as "all_reduce".
        on: A topology, or a mesh.
        axis: The axis of the mesh along which it runs. By default all devices are one group.
        algorithm: The one to start with: a name, or a schedule of your own, which joins the list.
        nbytes: The size to start with.

    Returns:
        A widget with the controls "algorithm", a name; "step", with 0 for the start; and "nbytes",
        which is a power of two from 1 KiB to 1 GiB, or the size that it started with.

    Raises:
        ScheduleError: If the collective or the algorithm is unknown.
        ShardingError: If `on` has no such axis.
        ImportError: If ipywidgets is not installed.

    Example:
        >>> from meshsim.topology import switch
        >>> explorer = algorithms("all_reduce", switch(4), algorithm="ring")
        >>> explorer.controls["step"].max
        6
    """
    _require_ipywidgets()
    from meshsim.viz.explore.algorithm_explorer import AlgorithmExplorer

    return AlgorithmExplorer(collective, on, axis, algorithm, nbytes)


def plans(ranking: training.Ranking | inference.Ranking) -> "Explorer":
    """Pick a plan on a search's front, and see its timeline and its memory.

    Args:
        ranking: What `training.search` or `inference.search` returned. If nothing in it fits, the
            plan that comes closest is shown.

    Returns:
        A widget with the control "plan", an index into `ranking.front`. For serving there is also
        "phase", which is "decode" or "prefill".

    Raises:
        FormatError: If it is no ranking, or has no plan to show.
        ImportError: If ipywidgets is not installed.

    Example:
        >>> import meshsim as ms
        >>> found = ms.inference.search("llama3-8b", ms.hardware("dgx-h100"), 512, 128, tp=8)
        >>> explorer = plans(found)
        >>> explorer.controls["phase"].value = "prefill"
    """
    _require_ipywidgets()
    from meshsim.viz.explore.plan_explorer import PlanExplorer

    return PlanExplorer(ranking)


def _require_ipywidgets() -> None:
    if not importlib.util.find_spec("ipywidgets"):
        raise ImportError("viz.explore needs ipywidgets, which the extra `notebooks` installs.")
