"""What each process of a real job has to itself. Here it is swapped whenever ranks change turns."""

import contextlib
import os
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from meshsim.interop.torch.internals import distributed as internals
from meshsim.sharding import Mesh
from meshsim.topology.network import codes_of
from meshsim.topology.parts import network_of


@dataclass
class Slot:
    """One piece of global state, and the value that is not installed now."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    value: Any


def attribute(owner: object, name: str, value: Any) -> Slot:
    return Slot(partial(getattr, owner, name), partial(setattr, owner, name), value)


def contents(table: dict[Any, Any]) -> Slot:
    """A dict that stays one object, since others keep it. Each rank starts with what it has now."""

    def write(entries: dict[Any, Any]) -> None:
        table.update(entries)
        if len(table) > len(entries):
            for key in table.keys() - entries.keys():
                del table[key]

    return Slot(table.copy, write, table.copy())


class ProcessState:
    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots = list(slots)

    def put_in(self) -> None:
        for slot in self.slots:
            slot.write(slot.value)
        _align_lightning()

    def take_out(self) -> None:
        for slot in self.slots:
            slot.value = slot.read()


def fresh_state(rank: int, variables: Mapping[str, str]) -> ProcessState:
    """That of a new process. Generators start apart on each rank, and alike in each run."""
    environ: Any = os.environ
    # os.environ stays one object, since modules keep it. Only the dict behind it is swapped.
    encoded = {environ.encodekey(k): environ.encodevalue(v) for k, v in variables.items()}
    seed = 2**31 + rank  # far from the seeds that people choose
    return ProcessState(
        [
            attribute(environ, "_data", environ._data | encoded),
            attribute(sys, "excepthook", sys.excepthook),
            Slot(random.getstate, random.setstate, random.Random(seed).getstate()),
            Slot(np.random.get_state, np.random.set_state, np.random.RandomState(seed).get_state()),
            Slot(
                torch.get_rng_state,
                torch.set_rng_state,
                torch.Generator().manual_seed(seed).get_state(),
            ),
            Slot(torch.get_default_dtype, torch.set_default_dtype, torch.get_default_dtype()),
            *(attribute(*each) for each in internals.module_state()),
            contents(internals.operator_handlers()),
            *map(_accelerate_state, ("PartialState", "AcceleratorState", "GradientState")),
        ]
    )


def _accelerate_state(class_name: str) -> Slot:
    """Hugging Face's Accelerate keeps the rank on its classes, and may be imported at any time."""
    not_loaded = SimpleNamespace(_shared_state={})

    def owner() -> Any:
        return getattr(sys.modules.get("accelerate.state"), class_name, not_loaded)

    return Slot(
        lambda: owner()._shared_state, lambda state: setattr(owner(), "_shared_state", state), {}
    )


def _align_lightning() -> None:
    """Lightning keeps the rank on a function, and may be imported at any time."""
    if module := sys.modules.get("lightning_utilities.core.rank_zero"):
        module.rank_zero_only.rank = int(os.environ.get("RANK", 0))


@contextlib.contextmanager
def restored(states: Sequence[ProcessState]) -> Iterator[None]:
    """Put back the caller's own state, whatever the ranks did to theirs."""
    own = ProcessState(map(replace, states[0].slots))
    threads = torch.get_num_threads()
    own.take_out()
    try:
        yield
    finally:
        own.put_in()
        torch.set_num_threads(threads)
        # Setting a variable also wrote it to the real environment, which child processes inherit.
        for name in {os.fsdecode(key) for state in states for key in state.slots[0].value}:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)


def torchrun_variables(mesh: Mesh) -> list[dict[str, str]]:
    """By rank, the environment that torchrun would give it. Nothing listens at the address."""
    nodes = codes_of(network_of(mesh.topology).host[mesh.ranks].tolist())[0].tolist()
    sizes = Counter(nodes)
    seen: Counter[int] = Counter()
    variables = []
    for rank, node in enumerate(nodes):
        given = {
            "RANK": rank,
            "WORLD_SIZE": mesh.size,
            "LOCAL_RANK": seen[node],
            "LOCAL_WORLD_SIZE": sizes[node],
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": len(sizes),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 29500,
            "TORCHELASTIC_RUN_ID": "meshsim",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "OMP_NUM_THREADS": torch.get_num_threads(),
        }
        variables.append({name: str(value) for name, value in given.items()})
        seen[node] += 1
    return variables
