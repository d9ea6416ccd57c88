"""`meshsim collective`: the main job."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from meshsim.cli import options
from meshsim.cli.checks import RUNNABLE, Check
from meshsim.cost.estimates import Estimate, estimate, label_of
from meshsim.errors import FormatError, ScheduleError, ShardingError, unknown
from meshsim.schedules import Schedule
from meshsim.schedules.collectives import COLLECTIVES, OPS
from meshsim.support.memory import as_native, native_dtype, require_host_memory
from meshsim.support.tables import text_table
from meshsim.units import parse_size

_DEFAULT_SMALLEST = 2**10
_DEFAULT_LARGEST = 2**26
_DEFAULT_TOTAL = 2**28  # of all ranks' buffers, which keeps the default run to seconds
_COPIES = 3  # of the input that a check holds at its peak, of which the limit allows for two


def _load(path: str) -> NDArray[Any]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # NumPy's header parser raises many kinds
        raise FormatError(
            f"{path} is not a whole .npy file of plain values ({error}). Write it with numpy.save."
        ) from None
    if not array.nbytes:
        raise FormatError(f"{path} holds an empty array, so there is nothing to move.")
    return as_native(array, FormatError)


def _lengths(
    check: Check, dtype: np.dtype[Any], begin: str | None, end: str | None, factor: int
) -> list[int]:
    """Elements in a row at each size, rounded down to whole parts as nccl-tests does."""
    default_end = min(_DEFAULT_LARGEST, _DEFAULT_TOTAL // check.rows)
    size = (
        min(_DEFAULT_SMALLEST, parse_size(end or default_end))
        if begin is None
        else parse_size(begin)
    )
    last = max(size, default_end) if end is None else parse_size(end)
    if not 0 < size <= last:
        raise click.UsageError(f"-b must be from 1 to -e, which is {last} bytes, not {size}.")
    parts = check.ranks if check.collective in ("all_gather", "reduce_scatter", "all_to_all") else 1
    lengths = []
    while size <= last:
        lengths.append(max(1, size // dtype.itemsize // parts) * parts)
        size *= factor
    return list(dict.fromkeys(lengths))


def _random_rows(lengths: list[int], dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    rng = np.random.default_rng(0)
    for length in lengths:
        values = rng.integers(-100, 101, length, np.int8)
        if dtype.kind == "b":
            yield values > 0
        elif dtype.kind in "iu":
            yield values.astype(dtype)
        else:
            yield (values / np.float32(64)).astype(dtype)


@click.command()
@click.argument("name_of_collective", metavar="COLLECTIVE")
@options.group_options
@click.option("-b", "--minbytes", "begin", metavar="SIZE", help="The first size.  [default: 1K]")
@click.option(
    "-e",
    "--maxbytes",
    "end",
    metavar="SIZE",
    help="The last.  [default: 64M, or less for large groups]",
)
@click.option(
    "-f", "--stepfactor", "factor", type=click.IntRange(min=2), help="Between sizes.  [default: 4]"
)
@click.option("-d", "--dtype", help="[default: float32]")
@click.option("-o", "--op", type=click.Choice(OPS), default="sum", show_default=True)
@click.option("--input", "path", metavar="FILE.npy", help="Use this array in place of random ones.")
@options.plot_option("predicted time against size")
@options.json_option
def collective(
    name_of_collective: str,
    begin: str | None,
    end: str | None,
    factor: int | None,
    dtype: str | None,
    op: str,
    path: str | None,
    algorithm: str | Schedule,
    root: int,
    plot: Path | None,
    as_json: bool,
    **where: Any,
) -> int:
    """Run a collective on real data, check it against NumPy, and predict its time."""
    if name_of_collective not in RUNNABLE:
        priced = " `meshsim estimate` prices that one." if name_of_collective in COLLECTIVES else ""
        raise ScheduleError(unknown("whole-mesh collective", name_of_collective, RUNNABLE) + priced)
    mesh, axes = options.group_of(**where)
    check = Check(name_of_collective, mesh, axes, op, algorithm, root)
    if path is None:
        element = native_dtype(dtype or "float32", ShardingError)
        if not element.itemsize or element.kind in "SUMm" or element.names:
            raise click.UsageError(
                f"-d takes a numeric dtype, not {element}. Use --input for others."
            )
        lengths = _lengths(check, element, begin, end, factor or 4)
        largest = lengths[-1] * element.itemsize
        rows = _random_rows(lengths, element)
    elif (begin, end, factor, dtype) == (None,) * 4:
        array = _load(path)
        element = array.dtype
        largest = array.nbytes
        rows = map(np.ravel, [array])
    else:
        raise click.UsageError("--input sets the size and dtype, so leave out -b, -e, -f and -d.")
    require_host_memory((check.rows + 2) * largest * _COPIES // 2, "checking the largest size")
    estimate(check.collective, 0, mesh, axes, algorithm, root)  # refuses before any data moves

    results = [(check.estimate(row), check.wrong_elements(row)) for row in rows]
    _report(check, element, results, as_json)
    options.save_plot(
        plot,
        "time_by_size",
        results[0][0].collective,
        mesh,
        axes,
        algorithms=None if algorithm == "auto" else [algorithm],
        sizes=(results[0][0].nbytes, results[-1][0].nbytes),
        root=root,
    )
    return int(any(wrong for _, wrong in results))


def _report(
    check: Check, dtype: np.dtype[Any], results: list[tuple[Estimate, int]], as_json: bool
) -> None:
    last = results[-1][0]
    if as_json:
        rows = [options.prediction(each) | {"wrong": wrong} for each, wrong in results]
        asked = {"collective": check.collective, "dtype": str(dtype), "op": check.op, "rows": rows}
        options.echo_json(options.setting(check.mesh, check.axes, last) | asked)
        return
    header: tuple[str, ...] = (
        "size (B)",
        "predicted time (us)",
        "80% of runs (us)",
        "algbw (GB/s)",
        "busbw (GB/s)",
        "algorithm",
        "wrong",
    )
    cells: list[tuple[str, ...]] = [
        (
            str(e.nbytes),
            f"{e.time * 1e6:.2f}",
            " to ".join(f"{end * 1e6:.1f}" for end in e.interval),
            f"{e.algbw / 1e9:.2f}",
            f"{e.busbw / 1e9:.2f}",
            label_of(e),
            str(wrong),
        )
        for e, wrong in results
    ]
    align = ">>>>><>"
    if not check.mesh.topology.calibration:  # ideal links have no spread
        header, *cells = ((*row[:2], *row[3:]) for row in (header, *cells))
        align = align[1:]
    click.echo(
        f"{check.collective} of {dtype} over {','.join(check.axes)} of {check.mesh.shape}, "
        f"on {check.mesh.topology.name}\n"
        "Values are computed and checked against NumPy. Times are predicted, not measured.\n"
        f"They rest on {last.basis}.\n\n{text_table(header, cells, align)}"
    )
