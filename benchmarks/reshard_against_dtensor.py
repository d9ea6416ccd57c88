"""Resharding plans beside DTensor's, over every pair of specs that both can express.

DTensor's planners choose its steps. meshsim's collectives then take those steps on an abstract
array, so one model prices both sides. All times here are predicted.
"""

import functools
import itertools
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshsim as ms
from meshsim.sharding.spec import axes_of
from meshsim.support.tables import text_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from reshard_checks import all_specs

CASES = {
    "one-node": ({"x": 4, "y": 2}, (384, 384, 384), ms.hardware("dgx-h100")),
    "uneven": ({"x": 4, "y": 2}, (385, 250, 7), ms.hardware("dgx-h100")),
    "small": ({"x": 4, "y": 2}, (8, 8, 8), ms.hardware("dgx-h100", 2, 4)),
    "two-nodes": ({"x": 4, "y": 2}, (384, 384, 384), ms.hardware("dgx-h100", 2, 4)),
    "torus": ({"x": 4, "y": 2}, (384, 384, 384), ms.hardware("tpu-v5e", shape=(4, 2))),
    "three-axes": ({"x": 2, "y": 3, "z": 2}, (384, 384, 384), ms.hardware("dgx-h100", 2, 6)),
}


class Price(NamedTuple):
    bytes_moved: int
    peak_bytes: int
    time: float


def dtensor_spec(spec, device_mesh, shape):
    names = device_mesh.mesh_dim_names
    placements = {name: Partial() if name in spec.unreduced else Replicate() for name in names}
    placements |= {name: Shard(d) for d, entry in enumerate(spec) for name in axes_of(entry)}
    order = tuple(
        ShardOrderEntry(d, tuple(map(names.index, axes_of(entry))))
        for d, entry in enumerate(spec)
        if entry
    )
    tensor = torch.empty(shape, device="meta")
    meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
    return DTensorSpec(device_mesh, tuple(placements.values()), meta, order)


def dtensor_steps(x, target, device_mesh, at_its_best):
    """At its best, it searches for the least cost and merges collectives over flattened meshes."""
    ends = [dtensor_spec(spec, device_mesh, x.shape) for spec in (x.spec, target)]
    steps = _redistribute._gen_transform_infos_non_cached(*ends, at_its_best)
    if at_its_best:
        placements = (end.placements for end in ends)
        steps = _redistribute._optimize_transform_infos(steps, device_mesh, *placements)
    for step in steps:
        dimensions = sorted(getattr(step, "original_mesh_dims", [step.mesh_dim]))
        yield tuple(x.mesh.axis_names[d] for d in dimensions), *step.src_dst_placements


def after_step(x, axes, before, after):
    if after.is_partial():
        return ms.reshard(x, x.spec.update(unreduced=x.spec.unreduced | set(axes)))
    if before.is_partial():
        return ms.reduce_scatter(x, axes, after.dim) if after.is_shard() else ms.all_reduce(x, axes)
    if before.is_shard():
        return ms.all_to_all(x, axes, after.dim) if after.is_shard() else ms.all_gather(x, axes)
    cuts = [axes_of(entry) + axes * (d == after.dim) for d, entry in enumerate(x.spec)]
    return ms.abstract(x.shape, x.dtype, x.mesh, x.spec.update(partitions=cuts))


def price_of(x, target, steps):
    tiles = [x.shards[0].shape]
    with ms.trace() as t:
        for step in steps:
            x = after_step(x, *step)
            tiles.append(x.shards[0].shape)
    assert x.spec == target, (x.spec, target)
    peak = max(torch.Size(tile).numel() for tile in tiles) * x.dtype.itemsize
    return Price(t.bytes_moved, peak, t.time)


def ours(x, target, theirs):
    return Price(
        ms.plan_reshard(x, target, objective="bytes").bytes_moved,
        ms.plan_reshard(x, target).peak_bytes,
        ms.plan_reshard(x, target, memory_limit=theirs.peak_bytes).time,
    )


def sums_what_stays(target, steps):
    """meshsim never adds up partial sums that are to stay, even where that would be quicker."""
    return any(before.is_partial() and set(axes) & target.unreduced for axes, before, _ in steps)


def summary(pairs):
    """DTensor's figure over meshsim's. The geometric mean leaves out pairs where one is zero."""
    worse = sum(mine > theirs * (1 + 1e-9) for mine, theirs in pairs)
    ratios = [theirs / mine for mine, theirs in pairs if mine and theirs]
    return worse, f"{statistics.geometric_mean(ratios):.2f}x (to {max(ratios):.1f}x)"


def compare(name, axes, shape, topology):
    mesh, specs = ms.Mesh(axes, topology), all_specs(axes, len(shape))
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=mesh.size)
    device_mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
    for count in range(2, len(axes) + 1):
        for names in itertools.combinations(axes, count):
            device_mesh[names]._flatten()
    # DTensor's search prices each edge anew for each pair, which would take most of this run.
    planner = _redistribute.get_redistribute_planner(
        device_mesh, dtensor_spec(specs[0], device_mesh, shape).tensor_meta
    )
    planner.cost_function = functools.cache(planner.cost_function)
    results, accepted = {False: [], True: []}, {False: 0, True: 0}
    for source, target in itertools.product(specs, specs):
        if target.unreduced <= source.unreduced:  # DTensor refuses to make partial sums
            x = ms.abstract(shape, "float32", mesh, source)
            for at_its_best, found in results.items():
                steps = list(dtensor_steps(x, target, device_mesh, at_its_best))
                theirs = price_of(x, target, steps)
                found.append((mine := ours(x, target, theirs), theirs))
                if mine.time > theirs.time * (1 + 1e-9) and sums_what_stays(target, steps):
                    accepted[at_its_best] += 1
    dist.destroy_process_group()
    _redistribute.clear_redistribute_planner_cache()
    for at_its_best, found in results.items():
        by_field = ([(mine[i], theirs[i]) for mine, theirs in found] for i in range(3))
        worse, ratios = zip(*map(summary, by_field), strict=True)
        worse = (*worse[:2], worse[2] - accepted[at_its_best])
        mode = "best" if at_its_best else "default"
        yield (
            name,
            f"{len(found):,}",
            mode,
            *ratios,
            "/".join(map(str, worse)),
            str(accepted[at_its_best]),
        )


if __name__ == "__main__":
    rows = [row for name in sys.argv[1:] or CASES for row in compare(name, *CASES[name])]
    header = (
        "case",
        "pairs",
        "DTensor",
        "bytes",
        "peak tile",
        "predicted time",
        "meshsim worse",
        "slower by choice",
    )
    print(f"DTensor {torch.__version__} over meshsim: the geometric mean, and the largest.")
    print(text_table(header, rows, "<><>>>>>"))
    sys.exit(any(row[-2] != "0/0/0" for row in rows))
