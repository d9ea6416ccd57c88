"""`sweep`: one function, called at every point of a grid."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeAlias

from meshsim.errors import FormatError
from meshsim.sweeps.running import run_all
from meshsim.sweeps.table import Record, Table

Grid: TypeAlias = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

MAX_POINTS = 2**20


def sweep(
    fn: Callable[..., Any], grid: Grid, executor: Executor | None = None, *, progress: bool = True
) -> Table:
    """Call a function at every point of a grid, and tabulate the results.

    A point that raises an exception gets its message in the column "error", and the sweep goes on.
    Ctrl-C returns the points that have finished.

    Args:
        fn: Takes a point's values as keywords. A result that is a dict, a named tuple or a training
            step gives several columns. Any other goes in the column "result".
        grid: The values of each keyword, to try in every combination; or a list of points, each a
            dict.
        executor: One from `concurrent.futures`, to run points side by side. None runs them in this
            thread.
        progress: Whether a long sweep shows how far it has come.

    Returns:
        A row for each point, in the grid's order with any executor.

    Raises:
        FormatError: If the grid is empty, malformed or too large, or `fn` cannot take its keywords.

    Example:
        >>> sweep(lambda size, rate: {"time": size / rate}, {"size": [8], "rate": [2, 0]})
        size  rate  time  error
           8     2     4
           8     0        ZeroDivisionError: division by zero
        1 of 2 points failed.
    """
    if not callable(fn):
        raise FormatError(f"sweep takes a function and then a grid, and {fn!r} is no function.")
    points = _points(grid)
    parameters = tuple(dict.fromkeys(name for point in points for name in point))
    _check_call(fn, points)
    calls = [partial(_cells, fn, point) for point in points]
    results, errors, _ = run_all(calls, executor, "sweeping", progress)

    taken = {*parameters, "error"}
    names = dict.fromkeys(name for index in sorted(results) for name in results[index])
    titles = {name: _free(name, {*taken, *names}) if name in taken else name for name in names}
    table = Table(
        {name: points[index].get(name) for name in parameters}
        | {title: results.get(index, {}).get(name) for name, title in titles.items()}
        | {"error": _worded(errors[index]) if index in errors else None}
        for index in sorted({*results, *errors})
    )
    table._columns = (*parameters, *titles.values(), "error")  # which no row may be there to show
    table._parameters = parameters
    table._unfinished = len(points) - len(table)
    return table


def _cells(fn: Callable[..., Any], point: Record) -> Record:
    """This runs in the worker, so that only the cells travel back."""
    result = fn(**point)
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        return {str(name): value for name, value in result.items()}
    return {"result": result}


def _free(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"result_{name}"
    return name


def _worded(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _points(grid: Grid) -> list[Record]:
    if isinstance(grid, Mapping):
        axes = [_listed(values, f"the values of {name!r}") for name, values in grid.items()]
        if (size := math.prod(map(len, axes))) > MAX_POINTS:
            raise FormatError(f"the grid has {size:,} points, and the limit is {MAX_POINTS:,}.")
        return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]
    points = _listed(grid, "the points of a grid")
    for point in points:
        if not isinstance(point, Mapping):
            raise FormatError(
                "a grid is a dict of lists, as in {'nodes': [2, 4]}, or a list of dicts, "
                f"and this list holds {point!r}."
            )
    return [dict(point) for point in points]


def _listed(values: Any, what: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise FormatError(f"{what} must be in a list, as in [{values!r}].")
    listed = list(itertools.islice(values, MAX_POINTS + 1))
    if not 0 < len(listed) <= MAX_POINTS:
        raise FormatError(f"{what} must number from 1 to {MAX_POINTS:,}.")
    return listed


def _check_call(fn: Callable[..., Any], points: list[Record]) -> None:
    """Refuse at once what would fail at every point."""
    for names in dict.fromkeys(map(tuple, points)):
        if "error" in names:
            raise FormatError("the column 'error' holds failures. Give the parameter another name.")
        try:
            inspect.signature(fn).bind(**dict.fromkeys(names))
        except TypeError as error:
            raise FormatError(
                f"the function cannot be called with the grid's names {list(names)}: {error}."
            ) from None
        except ValueError:
            pass  # a built-in function that tells no signature
