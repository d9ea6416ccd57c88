"""The pytest plugin. pytest imports it at every start, so it loads the rest only for a test."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

import meshsim

if TYPE_CHECKING:
    from meshsim import Communicator, Mesh, Topology

__tracebackhide__ = True

_MARKER = (
    "spmd(size or mesh, or axis sizes such as dp=2; topology=, seed=, timeout=, faults=, torch=, "
    "device=, shapes_only=, private=, shared=): "
    "run the test on every rank of a meshsim mesh, each with its own `comm`"
)
_TORCH_OPTIONS = ("device", "shapes_only", "private", "shared")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("meshsim")
    group.addoption(
        "--spmd-seeds",
        type=int,
        default=0,
        metavar="N",
        help="also run each spmd test under the interleavings of seeds 0 to N - 1",
    )
    group.addoption("--spmd-seed", type=int, metavar="SEED", help="run spmd tests under this seed")
    group.addoption(
        "--spmd-timeout", type=float, metavar="SECONDS", help="fail an spmd test that runs longer"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER)
    if config.option.spmd_seeds < 0:
        raise pytest.UsageError("--spmd-seeds takes a count, which cannot be negative.")
    if config.option.spmd_seeds and config.option.spmd_seed is not None:
        raise pytest.UsageError("give --spmd-seeds or --spmd-seed, not both.")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Each interleaving is a test of its own, so that it gets fresh fixtures."""
    count = metafunc.config.option.spmd_seeds
    if count and metafunc.definition.get_closest_marker("spmd"):
        ids = ["in_order", *(f"seed{seed}" for seed in range(count))]
        metafunc.fixturenames.append("_spmd_seed")
        metafunc.parametrize("_spmd_seed", [None, *range(count)], ids=ids)


class _CurrentCommunicator:
    """Fixtures are set up once for all ranks, so this stands for whichever rank uses it."""

    def _communicator(self) -> "Communicator":
        from meshsim.runtime.communicator import running_communicator

        caller = "`comm`, which fixtures can keep but not use while they are set up,"
        return running_communicator(caller)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._communicator(), name)

    def __getitem__(self, axis: Any) -> "Communicator":
        return self._communicator()[axis]


@pytest.fixture
def comm(request: pytest.FixtureRequest) -> Any:
    """This rank's meshsim communicator, in a test marked `spmd`."""
    if not request.node.get_closest_marker("spmd"):
        pytest.fail("the `comm` fixture needs a marker, such as @pytest.mark.spmd(4).", False)
    return _CurrentCommunicator()


def _mesh(topology: "Topology | None" = None, **axes: int) -> "Mesh":
    return meshsim.Mesh(axes, topology)


@pytest.fixture(scope="session")
def make_mesh() -> Callable[..., "Mesh"]:
    """Makes meshsim meshes: `make_mesh(dp=2, tp=4)`, with an optional `topology=`."""
    return _mesh


def pytest_runtest_setup(item: pytest.Item) -> None:
    is_unittest = hasattr(getattr(item, "cls", None), "assertEqual")
    if is_unittest and item.get_closest_marker("spmd"):
        pytest.fail(
            "unittest runs its own tests, so they cannot be marked spmd. Call spmd().", False
        )


def _launch(marker: pytest.Mark) -> tuple[Any, dict[str, Any], bool]:
    """The mesh, the options of `spmd`, and whether to initialise torch.distributed."""
    axes = dict(marker.kwargs)
    options = {name: axes.pop(name) for name in list(axes) if name in ("seed", "timeout", "faults")}
    # An axis may have one of these names too, but its size is a number.
    of_torch = [n for n in _TORCH_OPTIONS if n in axes and type(axes[n]) is not int]
    options |= {name: axes.pop(name) for name in of_torch}
    with_torch = axes.pop("torch", False) or bool(of_torch)
    topology = axes.pop("topology", None)
    if len(marker.args) + bool(axes) != 1:
        pytest.fail("write @pytest.mark.spmd(4), spmd(dp=2, tp=3) or spmd(mesh).", False)
    if axes or topology is not None:
        return _mesh(topology, **(axes or {"world": marker.args[0]})), options, with_torch
    return marker.args[0], options, with_torch


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not (marker := pyfuncitem.get_closest_marker("spmd")):
        return None
    from meshsim.runtime.launch import require_plain_function

    test = pyfuncitem.obj
    given = pyfuncitem.funcargs
    settings = pyfuncitem.config.option
    require_plain_function(test)
    mesh, options, with_torch = _launch(marker)
    options.setdefault("timeout", settings.spmd_timeout)
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    for seed in (settings.spmd_seed, parameters.get("_spmd_seed")):
        if seed is not None:
            options["seed"] = seed
    names = pyfuncitem._fixtureinfo.argnames

    def program(comm: "Communicator") -> None:
        test(**{n: comm if isinstance(given[n], _CurrentCommunicator) else given[n] for n in names})

    if with_torch:
        from meshsim.interop.torch.launch import spmd_with_torch

        spmd_with_torch(program, mesh, **options)
    else:
        meshsim.spmd(program, mesh, **options)
    return True
