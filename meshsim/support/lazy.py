"""Importing a package's names only when they are used, so that starting up stays quick."""

import importlib
import sys
from collections.abc import Mapping


def load_name(package: str, name: str, names_by_module: Mapping[str, str]) -> object:
    """For a package's `__getattr__`. Each module's names are one text, with spaces between them."""
    for module, names in names_by_module.items():
        if name in names.split():
            value = getattr(importlib.import_module(f"{package}.{module}"), name)
            setattr(sys.modules[package], name, value)
            return value
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
