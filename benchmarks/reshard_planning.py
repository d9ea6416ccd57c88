"""How long `plan_reshard` takes on a mesh of 4,096 devices with four axes."""

import random
import statistics
import sys
from pathlib import Path

import numpy as np
from timing import print_machine, seconds, verdict

import meshsim as ms
from meshsim.support.tables import text_table
from meshsim.units import format_time

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from reshard_checks import all_specs

AXES, SHAPE, PAIRS = {"a": 8, "b": 8, "c": 8, "d": 8}, (4096, 4096, 4096), 200
MACHINES = {
    "dgx-h100": lambda: ms.hardware("dgx-h100", nodes=512),
    "tpu-v4": lambda: ms.hardware("tpu-v4", shape=(16, 16, 16)),
    "ideal switch": lambda: None,
}


def plan_times(mesh, pairs):
    arrays = [(ms.abstract(SHAPE, "bfloat16", mesh, source), target) for source, target in pairs]
    return [seconds(lambda pair=pair: ms.plan_reshard(*pair)) for pair in arrays]


print_machine()
specs, rng = all_specs(AXES, len(SHAPE)), random.Random(0)
pairs = [rng.sample(specs, 2) for _ in range(PAIRS)]
rows, tails = [], []
for name, build in MACHINES.items():
    plan_times(ms.Mesh(AXES, build()), pairs[:5])  # loads the kernels
    # A topology remembers the routes and prices of earlier plans, so the first plan costs most.
    first = [plan_times(ms.Mesh(AXES, build()), [pair])[0] for pair in pairs[:20]]
    mesh = ms.Mesh(AXES, build())
    new, repeated = plan_times(mesh, pairs), plan_times(mesh, pairs)
    tails.append(np.percentile(new, 90))
    times = (statistics.median(first), *np.percentile(new, [50, 90, 100]), np.median(repeated))
    rows.append((name, *map(format_time, times)))
header = ("topology", "first plan", "new pair: median", "90th percentile", "slowest", "repeated")
print(text_table(header, rows, "<>>>>>"))
verdict("slowest 90th percentile, ms", 1e3 * max(tails), 100, at_most=True)
