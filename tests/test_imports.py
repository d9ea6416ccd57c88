"""No two files import each other, by any path. import-linter checks the layers themselves."""

import ast
from pathlib import Path

import networkx as nx

import meshsim

ROOT = Path(meshsim.__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "meshsim").rglob("*.py")
}


def imported_by(module):
    """Also inside functions, and for typing. A package that loads by name may load any module."""
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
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
