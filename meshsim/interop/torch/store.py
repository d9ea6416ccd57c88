"""Key/value stores. torch's own keep the data, and waiting on one passes the turn on.

A TCPStore is a view of one table for each port, and opens no socket.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import mock

import torch.distributed as dist

from meshsim.interop.torch.timeouts import (
    StoreTimeoutError,
    chosen_seconds,
    milliseconds,
    seconds_of,
)
from meshsim.runtime.ranks import Call, Rank
from meshsim.runtime.signatures import Signature
from meshsim.runtime.turns import OWN

__tracebackhide__ = True

_TORCH: Any = dist  # its stores are missing from its type stubs
_REAL = dict(vars(_TORCH.Store))
_TCPStore = _TORCH.TCPStore
_FIRST_FREE_PORT = 49152


class Client(_TORCH.PrefixStore):  # type: ignore[misc]
    """One rank's connection to the table at an address."""

    libuvBackend = True

    def __init__(self, table: Any, host: str, port: int) -> None:
        super().__init__("", table)
        self.host = host
        self.port = port

    def clone(self) -> "Client":
        return self


class Connections:
    """Those of one rank. `tables` are by port, and shared by all ranks."""

    def __init__(self, tables: dict[int, Any]) -> None:
        self.timeouts: dict[Any, timedelta] = {}  # by the store at the bottom of any prefixes
        self._tables = tables
        self._clients: list[Client] = []  # torch keeps only the half of each that is in C++

    def to_port(self, host: str, port: int) -> Client:
        free = (each for each in itertools.count(_FIRST_FREE_PORT) if each not in self._tables)
        return self._to_table(port := port or next(free), host, port)

    def to_default(self) -> Client:
        """The default process group's store."""
        return self._to_table(0, "127.0.0.1", 29500)

    def _to_table(self, key: int, host: str, port: int) -> Client:
        self._clients.append(Client(self._tables.setdefault(key, _TORCH.HashStore()), host, port))
        return self._clients[-1]


CONNECTIONS: ContextVar[Connections] = ContextVar("connections")


class _AnyClient(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Client | _TCPStore)


class TCPStore(metaclass=_AnyClient):  # a class, since annotations and isinstance name it
    def __new__(cls, host_name: str, port: int, *args: Any, **kwargs: Any) -> Any:
        if not (connections := CONNECTIONS.get(None)):
            return _TCPStore(host_name, port, *args, **kwargs)
        client = connections.to_port(host_name, port)
        if timeout := args[2] if len(args) > 2 else kwargs.get("timeout"):
            connections.timeouts[client] = timeout
        return client


def _root(store: Any) -> Any:
    while isinstance(store, _TORCH.PrefixStore) and not isinstance(store, Client):
        store = store.underlying_store
    return store


def _rank(store: Any) -> Rank | None:
    """The rank that is calling, unless the store is served from outside the run."""
    rank = OWN.turn and OWN.turn.owner
    is_ours = isinstance(_root(store), Client | _TORCH.HashStore | _TORCH.FileStore)
    is_connected = CONNECTIONS.get(None) is not None
    return rank if is_ours and is_connected and isinstance(rank, Rank) else None


def _call(rank: Rank, action: str) -> Call:
    return Call(rank, rank.world, rank.number, Signature(f"store.{action}"), rank.begin_call())


def _block(
    store: Any, keys: Sequence[str], is_over: Callable[[], bool], timeout: timedelta | None = None
) -> None:
    if (rank := _rank(store)) and not is_over():
        seconds = seconds_of(timeout) or chosen_seconds(
            CONNECTIONS.get().timeouts.get(_root(store))
        )
        missing = [key for key in keys if not _REAL["check"](store, [key])] or keys
        stall = rank.block_for(_call(rank, f"wait({missing[0]!r})"), seconds, is_over)
        if stall is not None:
            raise StoreTimeoutError(
                f"wait timeout after {milliseconds(seconds)}ms, keys: "
                f"{', '.join(f'/{key}' for key in keys)}\n{stall}"
            )


def wait(store: Any, keys: Sequence[str], *timeout: timedelta) -> None:
    _block(store, keys, partial(_REAL["check"], store, keys), *timeout)
    _REAL["wait"](store, keys, *timeout)


def get(store: Any, key: str) -> Any:
    _block(store, [key], partial(_REAL["check"], store, [key]))
    return _polling("get")(store, key)


def multi_get(store: Any, keys: Sequence[str]) -> Any:
    _block(store, keys, partial(_REAL["check"], store, keys))
    return _polling("multi_get")(store, keys)


def queue_pop(store: Any, key: str, block: bool = True) -> Any:
    if not block:
        return _polling("queue_pop")(store, key, False)
    _block(store, [key], lambda: _REAL["queue_len"](store, key) > 0)
    return _changing("queue_pop")(store, key)


def barrier(store: Any, key: str, world_size: int, timeout: timedelta | None = None) -> None:
    if not _rank(store):
        _REAL["barrier"](store, key, world_size, timeout)
        return
    _changing("add")(store, key, 1)
    _block(store, [key], lambda: _REAL["add"](store, key, 0) >= world_size, timeout)


def add(store: Any, key: str, amount: int) -> Any:
    return (_changing if amount else _polling)("add")(store, key, amount)


def set_timeout(store: Any, timeout: timedelta) -> None:
    if _rank(store):
        CONNECTIONS.get().timeouts[_root(store)] = timeout
    else:
        _REAL["set_timeout"](store, timeout)


def _timeout(store: Any) -> Any:
    own = CONNECTIONS.get(None)
    return (own and own.timeouts.get(_root(store))) or _REAL["timeout"].fget(store)


def _polling(name: str) -> Callable[..., Any]:
    """Programs call these in loops, until another rank has changed something."""

    def give_way_after(store: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return _REAL[name](store, *args, **kwargs)
        finally:
            if rank := _rank(store):
                rank.poll(_call(rank, f"{name}({args[0]!r})" if args else f"{name}()"))

    return give_way_after


def _changing(name: str) -> Callable[..., Any]:
    def note_progress(store: Any, *args: Any, **kwargs: Any) -> Any:
        if rank := _rank(store):
            rank.scheduler.idle_polls = 0
        return _REAL[name](store, *args, **kwargs)

    return note_progress


@contextlib.contextmanager
def installed() -> Iterator[None]:
    polls = ("check", "compare_set", "num_keys", "list_keys", "queue_len")
    changes = ("set", "append", "multi_set", "delete_key", "queue_push")
    methods: dict[str, Any] = {
        **{each.__name__: each for each in (wait, get, multi_get, queue_pop, barrier, add)},
        **{name: _polling(name) for name in polls},
        **{name: _changing(name) for name in changes},
        "set_timeout": set_timeout,
    }
    with (
        mock.patch.multiple(_TORCH.Store, timeout=property(_timeout), **methods),
        mock.patch.object(dist, "TCPStore", TCPStore),
    ):
        yield
