"""The JSON that nccl-tests writes with -J, as the run that it would have printed."""

from pathlib import PurePosixPath
from typing import Any

from meshsim.formats.nccl_log import ITEM_BYTES, LoggedRun, Row


def run_of(document: dict[str, Any]) -> LoggedRun:
    """A row's "line" is its place among the results. Raises whatever a malformed document does."""
    config = document["config"]
    program = PurePosixPath(document["args"][0]).name
    run = LoggedRun(1, program.partition("_perf")[0] if "_perf" in program else None)
    settings = dict(each.partition("=")[::2] for each in document.get("env", ()))
    run.forced = settings.get("NCCL_ALGO")
    run.fused = int(config.get("aggregated_iterations", 1))
    # Only the first GPU of each process is listed.
    gpus = range(min(int(config.get("nthreads", 1)) * int(config.get("ngpus", 1)), 2**10))
    for first in config.get("devices", ()):
        for i in gpus:
            run.devices[int(first["rank"]) + i] = (
                str(first["hostname"]),
                f"{first.get('device_hex')} {first['device'] + i}",
            )
        run.split |= first.get("group", 0) > 0
    for number, result in enumerate(document["results"], start=1):
        halves = [half for key in ("out_of_place", "in_place") if (half := result.get(key))]
        run.times_launches |= any("cpu_time" in half for half in halves)
        run.halves = ("in-place",) if not result.get("out_of_place") else run.halves
        cells = [str(result["redop"]).strip(), str(result["root"]).strip()]
        for half in halves:
            wrong = "N/A" if half.get("nwrong") is None else f"{half['nwrong']:.0f}"
            time = half.get("time", half.get("cpu_time"))
            cells += [f"{time:f}", f"{half['alg_bw']:f}", f"{half['bus_bw']:f}", wrong]
        dtype = result["type"] if result["type"] in ITEM_BYTES else None
        run.rows.append(
            Row(number, int(result["size"]), int(result["count"]), dtype, [*filter(None, cells)])
        )
    if str(document.get("out_of_bounds", {}).get("okay", "true")).lower() != "true":
        run.failed_at = 1
    return run
