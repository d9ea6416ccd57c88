"""Which modules each rank has a copy of: the user's own, and packages that are named.

One that a rank imports is imported again by every other. One that was loaded before the run is in
use already, so it stays one object, and only what its names are bound to is swapped.
"""

import functools
import glob
import importlib
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from meshsim.errors import MeshsimError, ShardingError
from meshsim.interop.torch.process_state import ProcessState, Slot, attribute, contents
from meshsim.support.call_sites import modules_being_imported

# Megatron keeps its process groups and its random states in its modules.
_ALWAYS_PRIVATE = ("megatron",)
# These register themselves with compiled code, which a process can do only once.
_ALWAYS_SHARED = ("meshsim", "meshsim_kernels", "numpy", "torch")
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


@functools.cache
def _holds_installed_packages(folder: str) -> bool:
    return next(glob.iglob("*.dist-info", root_dir=folder), None) is not None


def installed_folders() -> tuple[str, ...]:
    """Where the code lies that is not the user's own."""
    found = [path for path in map(os.path.abspath, sys.path) if _holds_installed_packages(path)]
    return (_STANDARD_LIBRARY, *(os.path.join(path, "") for path in found))


def _names(packages: Iterable[str] | str) -> tuple[str, ...]:
    names = (packages,) if isinstance(packages, str) else tuple(packages)
    for name in names:
        if not (isinstance(name, str) and all(map(str.isidentifier, name.split(".")))):
            raise ShardingError(f"a package is named as `import` would name it, not {name!r}.")
    return names


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


class OwnModules:
    """`private` names more packages to copy, and `shared` some of the user's not to copy."""

    def __init__(self, private: Iterable[str] = (), shared: Iterable[str] = ()) -> None:
        self._private = _names(private)
        self._shared = (*_ALWAYS_SHARED, *_names(shared))
        for name in self._private:
            if _is_within(name, (*self._shared, *sys.stdlib_module_names)):
                raise ShardingError(
                    f"ranks cannot each have a copy of {name!r}. They share the standard library "
                    f"and {', '.join(self._shared)}."
                )
        self._private += _ALWAYS_PRIVATE
        self._installed = installed_folders()
        self._seen = set(sys.modules)
        self._imported: set[str] = set()
        self._count = len(sys.modules)
        loaded = {id(m): vars(m) for name, m in list(sys.modules.items()) if self._is_own(name, m)}
        self._loaded = list(loaded.values())

    def slots(self) -> list[Slot]:
        """Those of one rank."""
        return [
            Slot(self._take_imported, self._put_imported, {}),
            # With locks of its own, a rank may wait for the others in the middle of an import.
            attribute(vars(importlib)["_bootstrap"], "_module_locks", {}),
            *map(contents, self._loaded),
        ]

    def keep(self, names: dict[str, Any], states: Iterable[ProcessState]) -> None:
        """After a run, bind in one module what the ranks bound in it, in rank order."""
        before = names.copy()
        for slot in (slot for state in states for slot in state.slots if slot.read == names.copy):
            names.update({k: v for k, v in slot.value.items() if before.get(k, names) is not v})

    def require_no_shared_import(self) -> None:
        """Only one rank runs the code of a shared module, and the others would find half of it."""
        for name in modules_being_imported():
            if not self._is_own(name, sys.modules.get(name)):
                raise MeshsimError(
                    f"this communicates while importing {name!r}, but ranks share that module, so "
                    "only one of them runs that code. Move it into a function, or give each rank "
                    f"a copy with --private {name.partition('.')[0]}."
                )

    def is_in_shared_import(self, frame: FrameType) -> bool:
        """Whether another rank, if it ran now, could find half a module."""
        names = modules_being_imported(frame)
        return any(not self._is_own(name, sys.modules.get(name)) for name in names)

    def _is_own(self, name: str, module: object) -> bool:
        if not isinstance(module, ModuleType):
            return False
        names: dict[str, Any] = object.__getattribute__(module, "__dict__")  # it may be lazy
        file = names.get("__file__", "")  # None, in a package that is only a folder
        if not ("__path__" in names if file is None else str(file).endswith(".py")):
            return False
        if not _is_within(name, self._private):
            places = [str(file)] if file else list(names["__path__"])
            if any(not os.path.isabs(p) or p.startswith(self._installed) for p in places):
                return False
        return not _is_within(name, self._shared)

    def _take_imported(self) -> dict[str, ModuleType]:
        modules = sys.modules
        if len(modules) != self._count:
            new = set(modules) - self._seen
            self._seen |= new
            self._imported |= {name for name in new if self._is_own(name, modules.get(name))}
        return {name: modules[name] for name in self._imported if name in modules}

    def _put_imported(self, own: dict[str, ModuleType]) -> None:
        for name in self._imported:
            sys.modules.pop(name, None)
        sys.modules.update(own)
        self._count = len(sys.modules)
