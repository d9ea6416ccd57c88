"""Reading XML, with a parser that expands no entities and fetches nothing."""

import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from meshsim.errors import FormatError, unknown
from meshsim.support.files import read_unpacked

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element


def read_xml(path: str | os.PathLike[str], root: str, what: str, limit: int) -> "Element":
    """The `root` element of a file of at most `limit` bytes, plain or gzipped."""
    from defusedxml import DefusedXmlException, ElementTree

    data = read_unpacked(path, limit)
    try:
        element = ElementTree.fromstring(data.lstrip(), forbid_dtd=True)
    except DefusedXmlException:
        raise FormatError(
            f"{path} has a DOCTYPE, which can declare entities, and those are not read. Remove it."
        ) from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise FormatError(f"{path} is not well-formed XML: {error}.") from None
    if element.tag != root:
        raise FormatError(f"{path} is not {what}: it starts with <{element.tag}>, not <{root}>.")
    return element


def text_of(element: "Element", name: str, choices: Collection[str] = ()) -> str:
    """An attribute that must be there and, if there are `choices`, be one of them."""
    if (text := element.get(name)) is None:
        raise FormatError(f"<{element.tag}> lacks {name}.")
    if choices and text.strip() not in choices:
        raise FormatError(unknown(name, text, choices))
    return text.strip()


def number_of(
    element: "Element", name: str, low: int, high: int, default: int | None = None
) -> int:
    """An attribute that is a whole number from `low` to `high`."""
    if default is not None and not element.get(name):
        return default
    text = text_of(element, name)
    try:
        if low <= (number := int(text)) <= high:
            return number
    except ValueError:
        pass
    raise FormatError(
        f"{name} of <{element.tag}> must be a whole number from {low} to {high:,}, "
        f"not {text[:40]!r}."
    )
