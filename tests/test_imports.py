"""What files and packages may know of each other. import-linter checks the layers themselves."""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import networkx as nx

import meshsim

ROOT = Path(meshsim.__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "meshsim").rglob("*.py")
}


@cache
def tree_of(path):
    return ast.parse(path.read_text("utf-8"))


def imported_by(module):
    """Also inside functions, and for typing. A package that loads by name may load any module."""
    for node in ast.walk(tree_of(FILES[module])):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in FILES else node.module for name in names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            if isinstance(name := node.args[0], ast.Constant):
                yield name.value
            elif module not in ("meshsim", "meshsim.support.display"):  # see the next test
                yield from (other for other in FILES if other.startswith(f"{module}."))


def test_there_is_no_circle_of_imports():
    graph = nx.DiGraph((a, b) for a in FILES for b in imported_by(a) if b in FILES)
    assert graph.number_of_edges() > 1000
    assert [each for each in nx.strongly_connected_components(graph) if len(each) > 1] == []


def test_what_the_package_loads_by_name_it_also_imports_for_typing():
    by_name = {f"meshsim.{name}" for name in (*meshsim._MODULES, *meshsim._NAMES_BY_MODULE)}
    assert by_name == set(imported_by("meshsim")) & FILES.keys() - {"meshsim.support.lazy"}


def private_attributes(package_files):
    """Those that a package's classes define, and those that it uses on anything but `self`."""
    defined, used = set(), {}
    for path in package_files:
        for node in ast.walk(tree_of(path)):
            if isinstance(node, ast.ClassDef):
                members = (getattr(each, "target", each) for each in node.body)
                defined |= {getattr(each, "name", getattr(each, "id", "")) for each in members}
            elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                if getattr(node.value, "id", "") not in ("self", "cls"):
                    used[node.attr] = f"{path.name}:{node.lineno}"
                elif isinstance(node.ctx, ast.Store):
                    defined.add(node.attr)
    return defined, used


def test_no_package_uses_a_private_attribute_of_another():
    packages = defaultdict(list)
    for module, path in FILES.items():
        if ".internals" not in module:  # where torch's private names are kept
            packages[module.partition(".")[2].partition(".")[0]].append(path)
    found = [private_attributes(paths) for paths in packages.values()]
    ours = set().union(*(defined for defined, _ in found))
    ours -= {"_replace", "_asdict", "_make"}  # every NamedTuple has these too
    assert len(ours) > 500
    assert [(used[name], name) for own, used in found for name in used.keys() & ours - own] == []
