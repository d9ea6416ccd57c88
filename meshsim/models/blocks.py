"""A layer, and the two kinds of block that can follow its attention: an MLP, or experts."""

from dataclasses import dataclass

from meshsim.errors import ShardingError, whole_number
from meshsim.models.attention_blocks import AttentionBlock, GroupedAttention
from meshsim.models.matrices import Matrix, SizedBlock


@dataclass(frozen=True, kw_only=True)
class MLP(SizedBlock):
    """A dense MLP, which every token goes through.

    Args:
        width: That of its inner layer. 0 is the model's `ffn`.
        gated: Whether it has a third matrix, as SwiGLU does. None is as in the model.
        bias: Whether its matrices have one. None is as in the model.

    Raises:
        ShardingError: If a size is no whole number.

    Example:
        >>> [each.outputs for each in MLP(width=1024, gated=True).matrices(256, tp=2)]
        [1024, 256]
    """

    width: int = 0
    gated: bool | None = None
    bias: bool | None = None

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """List the weights of one device.

        Args:
            hidden: The width of the model.
            tp: The devices that share the block.

        Returns:
            The matrix up, with the gate beside it, and the one down.
        """
        width = self.width // tp
        up = Matrix(hidden, width * (2 if self.gated else 1), self.bias)
        return up, Matrix(width, hidden, self.bias)


@dataclass(frozen=True, kw_only=True)
class Experts(SizedBlock):
    """Many MLPs, of which a router sends each token to a few.

    Args:
        count: How many there are. 0 is the model's `experts`.
        top_k: How many of them a token goes to. 0 is the model's.
        width: That of one expert's inner layer. 0 is the model's `ffn`.
        gated: Whether each has a third matrix, as SwiGLU does. None is as in the model.
        bias: Whether their matrices have one. None is as in the model.
        shared_width: That of a further MLP which every token goes through, or 0 for none.
        groups: How many equal groups the experts come in.
        top_groups: How many of those groups one token's experts may lie in.
        router_vectors: The parameters of the router and the gates, outside its matrix.

    Raises:
        ShardingError: If a size is no whole number.

    Example:
        >>> Experts(count=256, top_k=8, width=2048, shared_width=2048).shared.width
        2048
    """

    count: int = 0
    top_k: int = 0
    width: int = 0
    gated: bool | None = None
    bias: bool | None = None
    shared_width: int = 0
    groups: int = 1
    top_groups: int = 1
    router_vectors: int = 0

    @property
    def expert(self) -> MLP:
        """One of those that are routed to."""
        return MLP(width=self.width, gated=self.gated, bias=self.bias)

    @property
    def shared(self) -> MLP:
        """The one that every token goes through."""
        return MLP(width=self.shared_width, gated=self.gated, bias=self.bias)

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """List the weights of one device that every token meets.

        Args:
            hidden: The width of the model.
            tp: The devices that share the block.

        Returns:
            The router's matrix, and then those of the shared MLP if there is one.
        """
        router = Matrix(hidden, self.count, split=False)
        return router, *(self.shared.matrices(hidden, tp) if self.shared_width else ())


@dataclass(frozen=True)
class Layer:
    """One layer of a transformer: a block of attention, and then an MLP.

    Args:
        attention: Its first block. The default takes all its sizes from the model.
        mlp: Its second block, which is dense or of experts.
        norms: How many norms as wide as the model it has: one before each block, or also one after
            each, as in Gemma.

    Raises:
        ShardingError: If a block is of the wrong kind, or `norms` is not from 2 to 64.

    Example:
        >>> Layer(GroupedAttention(window=1024), norms=4).mlp == MLP()
        True
    """

    attention: AttentionBlock = GroupedAttention()  # noqa: RUF009, since it is frozen
    mlp: MLP | Experts = MLP()
    norms: int = 2

    def __post_init__(self) -> None:
        if not (isinstance(self.attention, AttentionBlock) and isinstance(self.mlp, MLP | Experts)):
            raise ShardingError(
                f"a Layer is a block of attention and then an MLP or Experts, not "
                f"{self.attention!r} and {self.mlp!r}."
            )
        self.__dict__["norms"] = whole_number(self.norms, "a Layer's norms", ShardingError, 2, 64)
