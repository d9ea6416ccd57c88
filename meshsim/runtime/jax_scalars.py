"""Scalars that mix with arrays as JAX's do, where NumPy would widen the result to 64 bits."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

_DEFAULTS: dict[type, type[np.generic]] = {int: np.int32, float: np.float32, complex: np.complex64}
_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}


# NumPy crashes on a scalar type with two bases, so these get their methods below.
class Index(np.int32):
    """What `axis_index` gives, and what integer arithmetic makes of that."""


class Float(np.float32):
    """A float32 that stays one when it meets an array of integers."""


class WeakFloat(np.float32):
    """One that came from a Python number, and so also gives way to a narrower float."""


_KINDS = (Index, Float, WeakFloat)


def _as_in_jax(self: Any, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
    """Integers take the dtype of any float that they meet. Without one, a fraction has 32 bits."""
    firm = (x.dtype for x in given if hasattr(x, "dtype") and type(x) not in (Index, WeakFloat))
    floats = [dtype for dtype in firm if "float" in dtype.name or dtype.kind == "c"]
    is_weak = not floats and any(type(x) in (float, WeakFloat) for x in given)
    takes_integers = any(kinds.startswith("i") for kinds in ufunc.types)
    dtype = floats[0] if floats else np.float32 if is_weak or not takes_integers else None

    def plain(x: Any) -> Any:
        is_small_integer = hasattr(x, "dtype") and x.dtype.kind in "iu" and x.itemsize < 8
        if dtype and (is_small_integer or type(x) is WeakFloat):
            return np.asarray(x).astype(dtype)
        return np.asarray(x) if type(x) in _KINDS else x

    result = getattr(ufunc, method)(*map(plain, given), **options)
    return WeakFloat(result) if is_weak and type(result) is np.float32 else as_scalar(result)


def _operator(ufunc: np.ufunc, is_reflected: bool) -> Callable[[Any, Any], Any]:
    def operate(self: Any, other: Any) -> Any:
        if not isinstance(other, int | float | complex | np.generic | np.ndarray):
            return NotImplemented
        return ufunc(other, self) if is_reflected else ufunc(self, other)

    return operate


# Between two scalars, NumPy's own operators would not ask `__array_ufunc__`.
_METHODS = {
    "__array_ufunc__": _as_in_jax,
    "__neg__": lambda self: np.negative(self),
    "__abs__": lambda self: np.absolute(self),
    **{f"__{name}__": _operator(ufunc, False) for name, ufunc in _OPERATORS.items()},
    **{f"__r{name}__": _operator(ufunc, True) for name, ufunc in _OPERATORS.items()},
}
for _kind, (_name, _method) in itertools.product(_KINDS, _METHODS.items()):
    setattr(_kind, _name, _method)


def narrowed(leaf: Any) -> Any:
    """A Python number in the 32 bits that JAX gives it, if it fits. Anything else stays as it is.

    >>> narrowed(1.5).dtype, narrowed(2**40)
    (dtype('float32'), 1099511627776)
    """
    fits = type(leaf) is not int or -(2**31) <= leaf < 2**31
    return _DEFAULTS[type(leaf)](leaf) if type(leaf) in _DEFAULTS and fits else leaf


def as_scalar(result: Any) -> Any:
    """A single int32 or float32 as one of the kinds above. Anything else stays as it is."""
    if getattr(result, "ndim", 1) == 0 and result.dtype in (np.int32, np.float32):
        return Index(result) if result.dtype == np.int32 else Float(result)
    return result


def is_number(leaf: object) -> bool:
    """Whether it is Python's, or comes from `axis_index`."""
    return type(leaf) in (int, float, *_KINDS)
