"""What all blocks are made of: whole-number sizes, and the matrices that follow from them.

A block lists its matrices, as one of `tp` devices holds them. Parameters, FLOPs and the matmuls of
both planners all follow from that list.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

from meshsim.compute.kernels import flag
from meshsim.errors import ShardingError, whole_number

MAX_WIDTH = 2**24


class Matrix(NamedTuple):
    """Weights that turn `inputs` numbers for each token into `outputs`."""

    inputs: int
    outputs: int
    bias: bool | None = False
    split: bool = True  # by tp. If not, each of its devices holds the whole.

    @property
    def parameters(self) -> int:
        return (self.inputs + bool(self.bias)) * self.outputs


@dataclass(frozen=True, kw_only=True)
class SizedBlock:
    """A size of 0, or a None, stands for the model's own."""

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            what = f"{type(self).__name__}'s {each.name}"
            if each.type is int:
                low = 0 if each.default == 0 else 1
                self.__dict__[each.name] = whole_number(value, what, ShardingError, low, MAX_WIDTH)
            elif value is not None:
                self.__dict__[each.name] = flag(value, what, ShardingError)
