"""Nested tuples, lists and dicts of arrays, which JAX calls pytrees. None is an empty one."""

from collections.abc import Callable
from typing import Any

from meshsim.errors import ShardingError


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, dict):
        return tree
    return dict(enumerate(tree)) if isinstance(tree, tuple | list) else None


def _outline(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict with keys {sorted(tree, key=str)}"
    if isinstance(tree, tuple | list):
        return f"a {type(tree).__name__} of {len(tree)}"
    return "None" if tree is None else "one array"


def _like(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, dict):
        return {key: children[key] for key in tree}
    values = list(children.values())
    return type(tree)(*values) if hasattr(tree, "_fields") else type(tree)(values)


def _in_order(tree: Any, children: dict[Any, Any]) -> list[Any]:
    """Keys are sorted, so that ranks which built a dict in different orders still agree."""
    return sorted(children, key=str) if isinstance(tree, dict) else list(children)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if (children := _children(tree)) is None:
        return None if tree is None else function(tree)
    return _like(tree, {k: map_leaves(function, children[k]) for k in _in_order(tree, children)})


def map_with_specs(
    function: Callable[[str, Any, list[Any]], Any], path: str, specs: Any, trees: list[Any]
) -> Any:
    """Call `function(path, spec, leaves)` for each place in trees that have one structure.

    One spec stands for all the leaves below it.
    """
    tree = trees[0]
    by_key = _children(specs)
    for number, other in enumerate(trees):
        if _outline(other) != _outline(tree):
            raise ShardingError(
                f"{path} is {_outline(tree)} on rank 0, but {_outline(other)} on rank {number}."
            )
    children = _children(tree)
    if by_key is not None and (children is None or by_key.keys() != children.keys()):
        raise ShardingError(
            f"{path} is {_outline(tree)}, but its specs are {_outline(specs)}. "
            "Give one PartitionSpec for all of it, or one for each part."
        )
    if children is None:
        return None if tree is None else function(path, specs, trees)
    mapped = {
        key: map_with_specs(
            function,
            f"{path}[{key!r}]",
            specs if by_key is None else by_key[key],
            [each[key] for each in trees],
        )
        for key in children
    }
    return _like(tree, mapped)
