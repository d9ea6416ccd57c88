"""Sizes, bandwidths and times, from and to text.

>>> parse_size("1GiB"), parse_size("1GB"), parse_size("1G")
(1073741824, 1000000000, 1073741824)
>>> parse_bandwidth("400Gb/s"), parse_time("1.5us")
(50000000000.0, 1.5e-06)
"""

import math
import numbers
import re
import sys
from collections.abc import Mapping, Sequence
from fractions import Fraction

from meshsim.errors import FormatError, unknown

__all__ = [
    "format_bandwidth",
    "format_size",
    "format_time",
    "parse_bandwidth",
    "parse_size",
    "parse_time",
]

Quantity = float | str

MAX_SIZE = 2**63 - 1

_QUANTITY = re.compile(r"([-+]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,2})?)\s*(\D*)")
_POWERS = {prefix: power for power, prefix in enumerate("KMGTP", start=1)}
_BYTES = (
    {"B": 1, "kB": 1000}
    | {f"{prefix}B": 1000**power for prefix, power in _POWERS.items()}
    | {f"{prefix}iB": 1024**power for prefix, power in _POWERS.items()}
)
_SIZES = _BYTES | {
    letter: 1024**power for prefix, power in _POWERS.items() for letter in (prefix, prefix.lower())
}
_BANDWIDTHS = {f"{unit}/s": Fraction(scale) for unit, scale in _BYTES.items()} | {
    unit[:-1] + bits: Fraction(scale, 8)
    for unit, scale in _BYTES.items()
    for bits in ("b/s", "bit/s", "bps")
}
_TIMES = {
    unit: Fraction(1, 1000**power)
    for unit, power in {"s": 0, "ms": 1, "us": 2, "\u00b5s": 2, "\u03bcs": 2, "ns": 3}.items()
}


def _is_finite(value: numbers.Real) -> bool:
    try:
        return math.isfinite(value)
    except OverflowError:  # a fraction
        return False


def _parse(value: Quantity, what: str, units: Mapping[str, int | Fraction]) -> Fraction:
    """The exact amount, so that "0.1GB" is a whole number of bytes."""
    if isinstance(value, str) and (match := _QUANTITY.fullmatch(value.strip())):
        digits, unit = match.groups()
        if unit and unit not in units:
            raise FormatError(f"cannot read the {what} {value!r}: {unknown('unit', unit, units)}")
        amount = Fraction(digits) * units.get(unit, 1)
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if abs(amount := Fraction(int(value))) > sys.float_info.max:
            raise FormatError(f"a {what} of {int(value).bit_length():,} bits is too large.")
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and _is_finite(value):
        amount = Fraction(float(value))
    else:
        raise FormatError(f"a {what} must be a finite number, with a unit if text, not {value!r}.")
    if amount < 0:
        raise FormatError(f"a {what} cannot be negative, and {value!r} is.")
    return amount


def parse_size(value: Quantity) -> int:
    """Read a number of bytes.

    Args:
        value: Bytes, or text such as "1.5GB" or "64MiB". A bare "K", "M" or "G" is a power of
            1024, as in nccl-tests.

    Returns:
        Bytes, rounded to a whole number.

    Raises:
        FormatError: If it is negative, past `2**63 - 1`, no number, or in an unknown unit.

    Example:
        >>> parse_size("1.5kB"), parse_size("4K")
        (1500, 4096)
    """
    if type(value) is int and 0 <= value <= MAX_SIZE:
        return value
    size = round(_parse(value, "size", _SIZES))
    if size > MAX_SIZE:
        raise FormatError(f"the size {value!r} is past the limit of 2**63 - 1 bytes.")
    return size


def parse_bandwidth(value: Quantity) -> float:
    """Read a bandwidth.

    Args:
        value: Bytes a second, or text such as "50GB/s" or "400Gbps". "B" is a byte and "b" a bit.

    Returns:
        Bytes a second.

    Raises:
        FormatError: If it is not a finite number above zero, or its unit is unknown.

    Example:
        >>> parse_bandwidth("400Gb/s") == parse_bandwidth("50GB/s")
        True
    """
    bandwidth = float(_parse(value, "bandwidth", _BANDWIDTHS))
    if bandwidth == 0:
        raise FormatError(f"a bandwidth must be above zero, such as '50GB/s', not {value!r}.")
    return bandwidth


def parse_time(value: Quantity) -> float:
    """Read a length of time.

    Args:
        value: Seconds, or text with the unit "s", "ms", "us" or "ns".

    Returns:
        Seconds.

    Raises:
        FormatError: If it is negative or not a finite number, or its unit is unknown.

    Example:
        >>> parse_time("250ms")
        0.25
    """
    return float(_parse(value, "time", _TIMES))


def _format(amount: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while float(f"{amount:.4g}") >= base and power < len(units) - 1:
        amount /= base
        power += 1
    return f"{amount:.4g} {units[power]}"


def format_size(nbytes: float) -> str:
    """Write a size with four significant digits, in powers of 1024.

    Args:
        nbytes: The size, in bytes.

    Returns:
        Text with a unit from B to EiB.

    Example:
        >>> format_size(3 << 19)
        '1.5 MiB'
    """
    return _format(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"))


def format_bandwidth(bytes_per_second: float) -> str:
    """Write a bandwidth with four significant digits, in powers of 1000.

    Args:
        bytes_per_second: The rate. Divide one in bits by 8 first.

    Returns:
        Text with a unit from B/s to TB/s.

    Example:
        >>> format_bandwidth(4.5e11)
        '450 GB/s'
    """
    return _format(bytes_per_second, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def format_time(seconds: float) -> str:
    """Write a length of time with four significant digits.

    Args:
        seconds: The time.

    Returns:
        Text with a unit from ns to s.

    Example:
        >>> format_time(0.00056)
        '560 us'
    """
    return _format(seconds * 1e9, 1000, ("ns", "us", "ms", "s")) if seconds else "0 s"
