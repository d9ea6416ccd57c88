"""What NCCL's topology XML says of a host: its GPUs, NICs and PCIe tree, with nothing assumed."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from meshsim.errors import FormatError
from meshsim.formats.xml_files import number_of, read_xml
from meshsim.topology.servers import MAX_PARTS

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

MAX_FILE_BYTES = 2**22
_DEEPEST = 32
_GPU_CLASSES = ("0x03", "0x12")  # an MI300 is a "processing accelerator"
_NIC_CLASS = "0x02"


@dataclass(eq=False)
class Item:
    """A socket, a bridge, a GPU, or one port of a NIC."""

    kind: str  # "socket", "pci", "gpu" or "nic"
    element: "Element"
    bus: str = ""
    link: float | None = None  # the bandwidth upwards, if the file has it
    below: list["Item"] = field(default_factory=list)

    def walk(self, kind: str) -> Iterator["Item"]:
        if self.kind == kind:
            yield self
        for item in self.below:
            yield from item.walk(kind)


def bus_id(text: str | None) -> str:
    """The same, however many digits its domain has."""
    domain, _, rest = (text or "").strip().lower().partition(":")
    return f"{domain.lstrip('0'):0>8}:{rest}"


def _link(pci: "Element") -> float | None:
    """The bytes a second that its lanes carry, after their line code."""
    found = re.match(r"\s*(\d{1,3}(?:\.\d+)?)\s*GT/s", pci.get("link_speed", ""))
    if not (found and (rate := float(found[1]))):
        return None
    payload = 8 / 10 if rate < 8 else 128 / 130 if rate < 64 else 242 / 256
    return rate * 1e9 * payload / 8 * (number_of(pci, "link_width", 0, 255, default=0) or 16)


def _items(parent: "Element", described: set[str], depth: int) -> Iterator[Item]:
    """A hint file has only PCI classes. In a dump, what NCCL did not describe it did not use."""
    if depth > _DEEPEST:
        raise FormatError(f"its <pci> elements nest more than {_DEEPEST} deep.")
    for element in parent:
        if element.tag == "nic":
            ports = element.findall("net") if "net" in described else [element]
            yield from (Item("nic", port) for port in ports)
        if element.tag != "pci":
            continue
        bus = bus_id(element.get("busid"))
        link = _link(element)
        kind = element.get("class", "")
        below = list(_items(element, described, depth + 1))
        if (gpu := element.find("gpu")) is not None:
            yield Item("gpu", gpu, bus, link)
        elif below:
            yield Item("pci", element, bus, link, below)
        elif kind.startswith(_GPU_CLASSES) and "gpu" not in described:
            yield Item("gpu", element, bus, link)
        elif kind.startswith(_NIC_CLASS) and "net" not in described:
            yield Item("nic", element, bus, link)


def read_tree(path: str | os.PathLike[str]) -> Item:
    """The host, with its sockets below it."""
    system = read_xml(path, "system", "a topology of NCCL", MAX_FILE_BYTES)
    cpus = system.findall("cpu")
    described = {element.tag for element in system.iter()}
    try:
        if len(hosts := {cpu.get("host_hash") for cpu in cpus} - {None}) > 1:
            raise FormatError(
                f"it has {len(hosts)} hosts. Keep the <cpu> elements of one host_hash."
            )
        sockets = [Item("socket", cpu, below=list(_items(cpu, described, 0))) for cpu in cpus]
        host = Item("host", system, below=sockets)
        buses = [gpu.bus for gpu in host.walk("gpu")]
        if not buses:
            raise FormatError("it has no GPU: no <gpu>, and no <pci> of class 0x03 under a <cpu>.")
        if len(buses) + len(list(host.walk("nic"))) > MAX_PARTS:
            raise FormatError(f"a node may have {MAX_PARTS} GPUs and NICs.")
        for bus in buses:
            if buses.count(bus) > 1:
                raise FormatError(f"two GPUs have the busid {bus[4:]}.")
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
    return host
