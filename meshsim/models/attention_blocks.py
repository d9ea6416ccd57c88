"""The three kinds of attention that a layer can begin with."""

from dataclasses import dataclass
from typing import TypeAlias

from meshsim.models.matrices import Matrix, SizedBlock


@dataclass(frozen=True, kw_only=True)
class GroupedAttention(SizedBlock):
    """Attention in which groups of heads share their keys and values.

    With as many `kv_heads` as `heads`, it is the original multi-head attention.

    Args:
        heads: The heads of queries. 0 is the model's.
        kv_heads: The heads of keys and values. 0 is the model's.
        head_dim: The width of one head. 0 is the model's.
        window: The most keys that a query sees, or 0 for all that come before it.
        chunked: Whether the window stands still, so that a query sees only its own chunk of that
            size.
        bias: Whether the queries, keys and values have one. None is as in the model.
        output_bias: Whether the projection out of the heads has one. None is as in the model.
        norms: The parameters of the norms on queries and keys, or 0 if there are none.
        gate: Whether a second projection, as wide as the queries, scales the result.
        values_are_keys: Whether one matrix makes both.
        sinks: Whether each head has a learned score that belongs to no key.

    Raises:
        ShardingError: If a size is no whole number.

    Example:
        >>> GroupedAttention().mean_keys(4096), GroupedAttention(window=128).mean_keys(4096)
        (2048.0, 126.0)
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
        """Count the key-value heads of one device.

        Args:
            tp: The devices that share the block.

        Returns:
            At least 1: with more devices than heads, several keep a copy of each.
        """
        return max(1, self.kv_heads // tp)

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """List the weights of one device.

        Args:
            hidden: The width of the model.
            tp: The devices that share the block.

        Returns:
            The matrix into the heads, and the one out of them.
        """
        queries = self.heads // tp * self.head_dim
        keys = self.local_kv_heads(tp) * self.head_dim
        made = queries * (1 + self.gate) + keys * (2 - self.values_are_keys)
        return Matrix(hidden, made, self.bias), Matrix(queries, hidden, self.output_bias)

    def vectors(self, tp: int) -> int:
        """Count the parameters of one device that are outside the matrices.

        Args:
            tp: The devices that share the block.

        Returns:
            Those of the norms and the sinks.
        """
        return self.norms + self.sinks * self.heads // tp

    def mean_keys(self, seq: int) -> float:
        """Count the keys that the causal mask and the window leave to a query.

        Args:
            seq: The tokens of a sequence.

        Returns:
            The mean over its queries.
        """
        reach = min(seq, self.window or seq)
        if self.chunked:
            chunks, rest = divmod(seq, reach)
            return (chunks * reach**2 + rest**2) / (2 * seq)
        return reach - reach**2 / (2 * seq)

    def mixing(self, seq: int, causal: bool) -> float:
        """Count the multiplications for one token that involve no weights.

        Args:
            seq: The tokens of a sequence.
            causal: Whether only the scores that the mask leaves count.

        Returns:
            Those of its scores, and of their product with the values.
        """
        keys = self.mean_keys(seq) if causal else min(seq, self.window or seq)
        return 2 * self.heads * self.head_dim * keys


@dataclass(frozen=True, kw_only=True)
class LatentAttention(SizedBlock):
    """DeepSeek's MLA: the keys and values of all heads are made from one short vector.

    Args:
        heads: How many there are. 0 is the model's.
        kv_rank: The length of that vector.
        query_rank: The length of the like for queries, or 0 if they are made directly.
        key_dim: The width of one head's key.
        rope_dim: The width of a further part of the key, which holds its position and which all
            heads share.
        value_dim: The width of one head's value.
        bias: Whether the projections into the short vectors, and out of the heads, have one. None
            is as in the model.

    Raises:
        ShardingError: If a size is no whole number.

    Example:
        >>> block = LatentAttention(heads=128, kv_rank=512, key_dim=128, rope_dim=64, value_dim=128)
        >>> block.matrices(7168, tp=8)[0].outputs  # what is cached for a token
        576
    """

    heads: int = 0
    kv_rank: int
    query_rank: int = 0
    key_dim: int
    rope_dim: int = 0
    value_dim: int
    bias: bool | None = None

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """List the weights of one device.

        Args:
            hidden: The width of the model.
            tp: The devices that share the block.

        Returns:
            The matrices down to the short vectors, up to queries, up to keys and values, and out of
            the heads.
        """
        heads = self.heads // tp
        return (
            Matrix(hidden, self.query_rank + self.kv_rank + self.rope_dim, self.bias, split=False),
            Matrix(self.query_rank or hidden, heads * (self.key_dim + self.rope_dim)),
            Matrix(self.kv_rank, heads * (self.key_dim + self.value_dim)),
            Matrix(heads * self.value_dim, hidden, self.bias),
        )

    def vectors(self, tp: int) -> int:
        """Count the parameters of one device that are outside the matrices.

        Args:
            tp: The devices that share the block.

        Returns:
            Those of the norms on the short vectors, which each device holds whole.
        """
        return self.query_rank + self.kv_rank

    @property
    def head_dim(self) -> int:
        """The mean of a key's and a value's. A head of that size does as much work."""
        return (self.key_dim + self.rope_dim + self.value_dim + 1) // 2

    def mixing(self, seq: int, causal: bool) -> float:
        """Count the multiplications for one token that involve no weights.

        Args:
            seq: The tokens of a sequence.
            causal: Whether only the scores that the mask leaves count.

        Returns:
            Those of its scores, and of their product with the values.
        """
        return self.heads * self.head_dim * seq * (1 if causal else 2)


@dataclass(frozen=True, kw_only=True)
class LinearAttention(SizedBlock):
    """Gated DeltaNet: in place of a cache, each head keeps a matrix of key_dim x value_dim.

    Args:
        heads: The heads of values. 0 is the model's.
        key_heads: The heads of keys and queries, which groups of `heads` share.
        key_dim: The width of one key.
        value_dim: The width of one value.
        taps: The tokens that its convolution spans. The default is Qwen3-Next's.

    Raises:
        ShardingError: If a size is no whole number.

    Example:
        >>> LinearAttention(key_heads=16, heads=32, key_dim=128, value_dim=128).state(tp=1)
        524288
    """

    heads: int = 0
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4

    def channels(self, tp: int) -> int:
        """Count the numbers of a token that go through the convolution.

        Args:
            tp: The devices that share the block.

        Returns:
            One device's share of the queries, keys and values.
        """
        return (2 * self.key_heads * self.key_dim + self.heads * self.value_dim) // tp

    def state(self, tp: int) -> int:
        """Count the numbers that stand in for the cache of one sequence.

        Args:
            tp: The devices that share the block.

        Returns:
            The elements of the matrices of one device's heads.
        """
        return self.heads // tp * self.key_dim * self.value_dim

    def matrices(self, hidden: int, tp: int) -> tuple[Matrix, ...]:
        """List the weights of one device.

        Args:
            hidden: The width of the model.
            tp: The devices that share the block.

        Returns:
            The matrix into the channels, a gate and two rates for each head; and the one out of the
            heads.
        """
        values = self.heads // tp * self.value_dim
        made = self.channels(tp) + values + 2 * self.heads // tp
        return Matrix(hidden, made), Matrix(values, hidden)

    def vectors(self, tp: int) -> int:
        """Count the parameters of one device that are outside the matrices.

        Args:
            tp: The devices that share the block.

        Returns:
            Those of the convolution, the rates and the norm.
        """
        return self.taps * self.channels(tp) + 2 * self.heads // tp + self.value_dim

    def mixing(self, seq: int, causal: bool) -> float:
        """Count the multiplications for one token that involve no weights.

        Args:
            seq: The tokens of a sequence.
            causal: Whether only the scores that the mask leaves count.

        Returns:
            Three for each element of the state, whatever the arguments: a token reads the state
            with its key, corrects it, and reads it with its query.
        """
        return 3 * self.state(1)


AttentionBlock: TypeAlias = GroupedAttention | LatentAttention | LinearAttention
