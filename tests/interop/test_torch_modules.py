"""Each rank has its own copy of the user's modules."""

import importlib
import sys

import pytest
from oracles import oracle

import meshsim as ms

torch = oracle("torch")

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

from meshsim.interop.torch import spawn

SUM = """
    import {0} as state
    dist.init_process_group()
    state.value = rank + 1
    state.seen.append(rank)
    dist.barrier()
    import {0} as again
    dist.all_reduce(total := torch.tensor(again.value))
    print("total", total.item(), "seen", len(again.seen))
"""
ANSWER = None


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes `name/inner/state.py`: beside the script, or among installed packages."""

    def write(name, installed, source="value, seen = 0, []"):
        root = tmp_path / "site" if installed else tmp_path
        (root / name / "inner").mkdir(parents=True)
        (root / name / "inner" / "__init__.py").touch()
        (root / name / "inner" / "state.py").write_text(source)
        if installed:
            (root / f"{name}-1.0.dist-info").mkdir()
        monkeypatch.syspath_prepend(root)
        return f"{name}.inner.state"

    yield write
    for name in [name for name in sys.modules if name.split(".")[0] in ("mine", "theirs")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "installed", "options", "is_own"),
    [
        ("mine", False, [], True),
        ("mine", False, ["--shared", "mine"], False),
        ("theirs", True, [], False),
        ("theirs", True, ["--private", "theirs"], True),
    ],
)
def test_whose_modules_are_copied(run, package, name, installed, options, is_own):
    module = package(name, installed)
    status, out, _ = run(SUM.format(module), "--ranks", "4", *options)
    assert not status
    assert out.count("total 10 seen 1\n" if is_own else "total 16 seen 4\n") == 4
    assert (module in sys.modules) != is_own


@pytest.mark.parametrize("installed", [False, True])
def test_only_a_ranks_own_module_may_communicate_while_it_is_imported(run, package, installed):
    source = "import torch\ntorch.distributed.all_reduce(total := torch.tensor(1))"
    module = package("mine", installed, source)
    status, out, err = run(f"dist.init_process_group(); import {module} as m; print(m.total)")
    assert (bool(status), out.count("tensor(2)")) == ((True, 0) if installed else (False, 2))
    assert ("--private mine" in err) == installed


def test_a_module_that_was_loaded_before_the_run(package):
    state = importlib.import_module(package("mine", installed=False))

    def program(rank, size):
        global ANSWER
        state.value, state.added, ANSWER = rank + 1, rank, -rank
        dist.barrier()
        return state.value, state.added, ANSWER

    assert spawn(program, 3) == [(1, 0, 0), (2, 1, -1), (3, 2, -2)]
    assert (state.value, hasattr(state, "added")) == (0, False)
    assert ANSWER == -2  # the function's own module keeps what the last rank left in it


@pytest.mark.parametrize("name", ["torch.nn", "numpy", "json", "not a name"])
def test_what_cannot_be_copied(name):
    with pytest.raises(ms.ShardingError, match=name):
        spawn(print, 2, private=[name])


def test_loss_parallel():
    logits, labels = torch.linspace(-2, 3, 48).view(6, 8).sin(), torch.arange(6)

    def program(rank, size):
        sharded = distribute_tensor(logits, init_device_mesh("cpu", (size,)), [Shard(1)])
        with loss_parallel():
            loss = torch.nn.functional.cross_entropy(sharded.requires_grad_(), labels)
            loss.backward()
        return loss.to_local().item()

    expected = torch.nn.functional.cross_entropy(logits, labels).item()
    assert spawn(program, 4) == pytest.approx([expected] * 4)
