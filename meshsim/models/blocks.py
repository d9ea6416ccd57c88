"""The few kinds of block that layers are made of: three of attention, and two of MLP.

A block lists its matrices, as one of `tp` devices holds them. Parameters, FLOPs and the matmuls of
both planners all follow from that list. A size of 0, or a None, stands for the model's own.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple, TypeAlias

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
class _Block:
    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            what = f"{type(self).__name__}'s {each.name}"
            if each.type is int:
                low = 0 if each.default == 0 else 1
                self.__dict__[each.name] = whole_number(value, what, ShardingError, low, MAX_WIDTH)
            elif value is not None:
                self.__dict__[each.name] = flag(value, what, ShardingError)


@dataclass(frozen=True, kw_only=True)
class GroupedAttention(_Block):
    """Groups of `heads` share each of `kv_heads`. With as many of both, it is the original.

    >>> GroupedAttention(window=128).mean_keys(4096) < GroupedAttention().mean_keys(4096) == 2048
    True

    window: the most keys that a query sees, or 0 for all that come before it.
    chunked: whether the window stands still, so that a query sees only its own chunk of that size.
    bias, output_bias: of the queries, keys and values; and of the projection that follows.
    norms: the parameters of the norms on queries and keys, or 0 if there are none.
    gate: whether a second projection, as wide as the queries, scales the result.
    values_are_keys: whether one matrix makes both.
    sinks: whether each head has a learned score that belongs to no key.

    Raises ShardingError for a size that is no whole number.
    """

    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    window: int = 0
    chunked: bool = False
    bias: bool | None = None
    output_bias: bool | None = None
    norms: int = 0
    gate: bool = False
    values_are_keys: bool = False
    sinks: bool = False

    def local_kv_heads(self, tp: int) -> int:
        """Those of one device. With more devices than heads, several keep a copy of each."""
        return max(1, self.kv_heads // tp)

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """Into the heads, and out of them."""
        queries = self.heads // tp * self.head_dim
        keys = self.local_kv_heads(tp) * self.head_dim
        made = queries * (1 + self.gate) + keys * (2 - self.values_are_keys)
        return Matrix(hidden, made, self.bias), Matrix(queries, hidden, self.output_bias)

    def vectors(self, tp: int) -> int:
        """Its parameters outside the matrices."""
        return self.norms + self.sinks * self.heads // tp

    def mean_keys(self, seq: int) -> float:
        """How many keys the causal mask and the window leave to the average query."""
        reach = min(seq, self.window or seq)
        if self.chunked:
            chunks, rest = divmod(seq, reach)
            return (chunks * reach**2 + rest**2) / (2 * seq)
        return reach - reach**2 / (2 * seq)

    def mixing(self, seq: int, causal: bool) -> float:
        """The multiplications for one token that involve no weights."""
        keys = self.mean_keys(seq) if causal else min(seq, self.window or seq)
        return 2 * self.heads * self.head_dim * keys


@dataclass(frozen=True, kw_only=True)
class LatentAttention(_Block):
    """DeepSeek's MLA: the keys and values of all heads are made from one short vector.

    >>> block = LatentAttention(heads=128, kv_rank=512, key_dim=128, rope_dim=64, value_dim=128)
    >>> block.matrices(7168, tp=8)[0].outputs  # what is cached for a token
    576

    kv_rank, query_rank: the length of that vector, and of the like for queries, or 0 for none.
    key_dim, value_dim: of one head.
    rope_dim: of the further part of a key that holds its position, and that all heads share.
    bias: of the projections into those vectors, and out of the heads.

    Raises ShardingError for a size that is no whole number.
    """

    heads: int = 0
    kv_rank: int
    query_rank: int = 0
    key_dim: int
    rope_dim: int = 0
    value_dim: int
    bias: bool | None = None

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """Down to the short vectors, up to queries, up to keys and values, and out of the heads."""
        heads = self.heads // tp
        return (
            Matrix(hidden, self.query_rank + self.kv_rank + self.rope_dim, self.bias, split=False),
            Matrix(self.query_rank or hidden, heads * (self.key_dim + self.rope_dim)),
            Matrix(self.kv_rank, heads * (self.key_dim + self.value_dim)),
            Matrix(heads * self.value_dim, hidden, self.bias),
        )

    def vectors(self, tp: int) -> int:
        """Its parameters outside the matrices."""
        return self.query_rank + self.kv_rank

    @property
    def head_dim(self) -> int:
        """The mean of a key's and a value's. A head of that size does as much work."""
        return (self.key_dim + self.rope_dim + self.value_dim + 1) // 2

    def mixing(self, seq: int, causal: bool) -> float:
        """The multiplications for one token that involve no weights."""
        return self.heads * self.head_dim * seq * (1 if causal else 2)


@dataclass(frozen=True, kw_only=True)
class LinearAttention(_Block):
    """Gated DeltaNet: in place of a cache, each head keeps a matrix of key_dim x value_dim.

    >>> LinearAttention(key_heads=16, heads=32, key_dim=128, value_dim=128).state(tp=1)
    524288

    heads, key_heads: of values; and of keys and queries, which groups of them share.
    taps: the tokens that its convolution spans.

    Raises ShardingError for a size that is no whole number.
    """

    heads: int = 0
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4

    def channels(self, tp: int) -> int:
        """The queries, keys and values of a token, which go through the convolution."""
        return (2 * self.key_heads * self.key_dim + self.heads * self.value_dim) // tp

    def state(self, tp: int) -> int:
        """The numbers in the matrices of one sequence."""
        return self.heads // tp * self.key_dim * self.value_dim

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """Into the channels, a gate and two rates for each head; and out of the heads."""
        values = self.heads // tp * self.value_dim
        made = self.channels(tp) + values + 2 * self.heads // tp
        return Matrix(hidden, made), Matrix(values, hidden)

    def vectors(self, tp: int) -> int:
        """Its parameters outside the matrices."""
        return self.taps * self.channels(tp) + 2 * self.heads // tp + self.value_dim

    def mixing(self, seq: int, causal: bool) -> float:
        """A token reads the state with its key, corrects it, and reads it with its query."""
        return 3 * self.state(1)


@dataclass(frozen=True, kw_only=True)
class MLP(_Block):
    """A dense MLP of some `width`. If it is `gated`, as SwiGLU is, it has a third matrix.

    >>> [each.outputs for each in MLP(width=1024, gated=True).matrices(256, tp=2)]
    [1024, 256]

    Raises ShardingError for a size that is no whole number.
    """

    width: int = 0
    gated: bool | None = None
    bias: bool | None = None

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """Up, with the gate beside it, and down."""
        width = self.width // tp
        up = Matrix(hidden, width * (2 if self.gated else 1), self.bias)
        return up, Matrix(width, hidden, self.bias)


@dataclass(frozen=True, kw_only=True)
class Experts(_Block):
    """`count` MLPs of some `width`, of which a router sends each token to `top_k`.

    >>> Experts(count=256, top_k=8, width=2048, shared_width=2048).shared.width
    2048

    shared_width: that of a further MLP which every token goes through, or 0 for none.
    groups, top_groups: experts come in so many groups, and a token's all lie in so many of them.
    router_vectors: the parameters of the router and the gates, outside its matrix.

    Raises ShardingError for a size that is no whole number.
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
        """Those that every token meets: the router's, and the shared MLP's."""
        router = Matrix(hidden, self.count, split=False)
        return router, *(self.shared.matrices(hidden, tp) if self.shared_width else ())


AttentionBlock: TypeAlias = GroupedAttention | LatentAttention | LinearAttention


@dataclass(frozen=True)
class Layer:
    """A block of attention and then an MLP, with `norms` norms as wide as the model around them.

    >>> Layer(GroupedAttention(window=1024), norms=4).mlp == MLP()
    True

    Raises ShardingError for a block of the wrong kind.
    """

    attention: AttentionBlock = GroupedAttention()
    mlp: MLP | Experts = MLP()
    norms: int = 2

    def __post_init__(self) -> None:
        if not (isinstance(self.attention, AttentionBlock) and isinstance(self.mlp, MLP | Experts)):
            raise ShardingError(
                f"a Layer is a block of attention and then an MLP or Experts, not "
                f"{self.attention!r} and {self.mlp!r}."
            )
        self.__dict__["norms"] = whole_number(self.norms, "a Layer's norms", ShardingError, 2, 64)
