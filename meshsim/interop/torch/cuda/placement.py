"""On which device an operator runs, and the error if its tensors are on several."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from meshsim.interop.torch.cuda.gpus import HOST, Gpu, StorageTag, storage_behind
from meshsim.interop.torch.internals.dispatch import Schema

# Arguments that may be on the host, although the operator runs on a GPU.
_MAY_BE_ON_THE_HOST = frozenset(
    [("index", "indices"), ("index_put", "indices"), ("index_put_", "indices")]
    + [("_index_put_impl_", "indices"), ("_pack_padded_sequence", "lengths")]
    + [(name, "scalars") for name in ("_foreach_addcmul_", "_foreach_addcdiv_")]
)
COPIES = ("copy_", "_foreach_copy_", "_to_copy")


class Operand(NamedTuple):
    argument: str
    tensor: Tensor
    tag: StorageTag | None

    @property
    def place(self) -> int:
        return self.tag.place if self.tag else HOST


def name_of(place: int) -> str:
    return "cpu" if place == HOST else f"cuda:{place}"


def common_place(gpu: Gpu, schema: Schema, operands: Sequence[Operand]) -> int:
    """Loose tensors are moved to where the others are."""
    binding = [each for each in operands if _binds(schema, each)] or operands[:1]
    if schema.name in COPIES and not any(each.tag and each.tag.is_loose for each in binding):
        return operands[0].place
    firm = [each for each in binding if not (each.tag and each.tag.is_loose)]
    place = (firm or binding)[0].place
    stray = next((each for each in firm if each.place != place), None)
    if stray and schema.name not in COPIES:
        described = (
            f"{o.argument} {list(o.tensor.shape)} is on {name_of(o.place)}"
            for o in (firm[0], stray)
        )
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{name_of(place)} and {name_of(stray.place)}! In {schema.name}, "
            f"{' and '.join(described)}. A real GPU refuses this too: move one with .to(device)."
        )
    for _, tensor, tag in binding:
        if firm and tag and tag.is_loose:
            tag.is_loose = False
            if tag.place != place:
                tag.move(gpu, place, storage_behind(tensor).nbytes(), tag.name)
    return place


def _binds(schema: Schema, operand: Operand) -> bool:
    """A number on the host goes with anything."""
    if operand.place != HOST or operand.argument in schema.written:
        return True
    return bool(operand.tensor.ndim) and (schema.name, operand.argument) not in _MAY_BE_ON_THE_HOST
