"""The three kinds of kernel. Each says what is computed, and knows nothing of any device."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from meshsim.compute.dtypes import BITS, dtype_name
from meshsim.errors import MeshsimError, WorkloadError, whole_number
from meshsim.units import MAX_SIZE, Quantity, parse_size


def _size(value: object, what: str) -> int:
    if type(value) is int and 0 <= value <= MAX_SIZE:  # planners make kernels by the thousand
        return value
    return whole_number(value, what, WorkloadError, 0, MAX_SIZE)


def flag(value: object, what: str, error: type[MeshsimError]) -> bool:
    """Return `value` as a bool. Text such as "false" would be true, so it raises `error`."""
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise error(f"{what} must be True or False, not {value!r}.")


def _bytes(elements: int, dtype: str) -> int:
    return (elements * BITS[dtype] + 7) // 8


def _causal_scores(positions: int, reach: int) -> int:
    """What the first so many positions see: a triangle, and then a band as wide as the reach."""
    triangle = min(positions, reach)
    return triangle * (triangle + 1) // 2 + (positions - triangle) * reach


@dataclass(frozen=True, init=False)
class Matmul:
    """The product `[m, k] @ [k, n]`, `batch` times in one call.

    Args:
        m: The rows of the result: in a layer, the tokens.
        n: The columns of the result.
        k: The length of each sum.
        dtype: That of the operands, as a name or a NumPy dtype. Below 16 bits, the `[m, k]`
            operand is the activations, which are quantised on the way in.
        batch: How many such products there are, each with operands of its own.
        quantised: Whether the activations come in `dtype` already, so that none of that is paid.

    Raises:
        WorkloadError: If a size is negative or not whole, or the dtype is not numeric.

    Example:
        >>> op = Matmul(4096, 1024, 512)
        >>> op.flops, op.nbytes
        (4294967296, 13631488)
    """

    m: int
    n: int
    k: int
    dtype: str
    batch: int
    quantised: bool = field(default=False, repr=False)

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        dtype: DTypeLike = "bfloat16",
        batch: int = 1,
        quantised: bool = False,
    ) -> None:
        self.__dict__.update(
            m=_size(m, "Matmul's m"),
            n=_size(n, "Matmul's n"),
            k=_size(k, "Matmul's k"),
            dtype=dtype_name(dtype),
            batch=_size(batch, "Matmul's batch"),
            quantised=flag(quantised, "Matmul's quantised", WorkloadError),
        )

    @property
    def flops(self) -> int:
        """A multiplication and an addition for each term."""
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def nbytes(self) -> int:
        """Both operands read once, and the result written once."""
        m, n, k = self.m, self.n, self.k
        return _bytes(self.batch * (m * k + k * n + m * n), self.dtype)


@dataclass(frozen=True, init=False)
class Attention:
    """Fused attention, whose scores never reach memory.

    Args:
        batch: The number of sequences.
        heads: The heads of queries.
        seq: The queries of each sequence. Decoding has 1.
        head_dim: The elements of one query, key or value.
        kv_heads: The heads of keys and values, which groups of query heads share. By default each
            has its own.
        kv_seq: The keys of each sequence, with those that are cached. The queries are the last
            `seq` positions. By default there is no cache, so it is `seq`.
        causal: Whether a query sees only the keys up to its own position.
        window: The most keys that a query sees. None is no limit.
        dtype: That of the queries, keys and values, as a name or a NumPy dtype.
        backward: Whether it is the backward pass alone, in place of the forward pass.
        portable: Whether the kernel is not tuned to the chip, as PyTorch's FlashAttention-2 is not.

    Raises:
        WorkloadError: If a size is negative or not whole, `kv_heads` does not divide `heads`, or
            the dtype is not numeric.

    Example:
        >>> Attention(1, 1, 4, 64, causal=True).flops == (1 + 2 + 3 + 4) * 4 * 64
        True
    """

    batch: int
    heads: int
    seq: int
    head_dim: int
    kv_heads: int
    kv_seq: int
    causal: bool
    window: int | None
    dtype: str
    backward: bool
    portable: bool = False

    def __init__(
        self,
        batch: int,
        heads: int,
        seq: int,
        head_dim: int,
        kv_heads: int | None = None,
        kv_seq: int | None = None,
        causal: bool = False,
        window: int | None = None,
        dtype: DTypeLike = "bfloat16",
        backward: bool = False,
        portable: bool = False,
    ) -> None:
        self.__dict__.update(
            batch=_size(batch, "Attention's batch"),
            heads=_size(heads, "Attention's heads"),
            seq=_size(seq, "Attention's seq"),
            head_dim=_size(head_dim, "Attention's head_dim"),
            kv_heads=_size(heads if kv_heads is None else kv_heads, "Attention's kv_heads"),
            kv_seq=_size(seq if kv_seq is None else kv_seq, "Attention's kv_seq"),
            causal=flag(causal, "Attention's causal", WorkloadError),
            window=None if window is None else _size(window, "Attention's window"),
            dtype=dtype_name(dtype),
            backward=flag(backward, "Attention's backward", WorkloadError),
            portable=flag(portable, "Attention's portable", WorkloadError),
        )
        if self.heads and (not self.kv_heads or self.heads % self.kv_heads):
            raise WorkloadError(
                f"Attention cannot share {kv_heads} kv_heads evenly among {heads} heads. "
                "Give a kv_heads that divides heads."
            )

    @property
    def _reach(self) -> int:
        """The most keys that one query sees."""
        return self.kv_seq if self.window is None else min(self.window, self.kv_seq)

    @property
    def _keys(self) -> int:
        """The keys that some query sees."""
        reach = self._reach
        return min(self.kv_seq, reach + self.seq - 1) if reach and self.seq else 0

    @property
    def _scores(self) -> int:
        """The pairs of a query and a key that the mask leaves, in one head of one sequence."""
        reach = self._reach
        if not self.causal:
            return self.seq * reach
        earlier = max(self.kv_seq - self.seq, 0)
        return _causal_scores(self.kv_seq, reach) - _causal_scores(earlier, reach)

    @property
    def flops(self) -> int:
        """Two products forward. Five backward, since the scores are computed again."""
        products = 5 if self.backward else 2
        return products * 2 * self.batch * self.heads * self._scores * self.head_dim

    @property
    def nbytes(self) -> int:
        """Queries, outputs, and the keys and values in reach. Backward, their gradients too."""
        rows = 2 * self.heads * self.seq + 2 * self.kv_heads * self._keys
        copies = 2 if self.backward else 1
        return _bytes(copies * self.batch * rows * self.head_dim, self.dtype)


@dataclass(frozen=True, init=False)
class MemoryBound:
    """A well-written kernel that only streams through memory: a norm, a copy, an optimizer.

    Args:
        nbytes: All that it reads plus all that it writes, in bytes or as text such as "1GiB".

    Raises:
        FormatError: If the size cannot be read.

    Example:
        >>> MemoryBound("1KiB")
        MemoryBound(nbytes=1024)
    """

    nbytes: int

    def __init__(self, nbytes: Quantity) -> None:
        self.__dict__.update(nbytes=parse_size(nbytes))

    @property
    def flops(self) -> int:
        """Zero, since its arithmetic hides behind its memory traffic."""
        return 0


Kernel: TypeAlias = Matmul | Attention | MemoryBound


def kind_of(op: Kernel) -> str:
    """Which of the kinds that are measured apart it is."""
    if isinstance(op, Attention):
        return "decode" if op.seq == 1 and op.kv_seq > 1 else "prefill"
    return "matmul" if isinstance(op, Matmul) else "memory_bound"
