"""What one device does in a forward pass over a batch: a prefill, or one step of decoding."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from meshsim.compute import Attention, Matmul, MemoryBound
from meshsim.compute.dtypes import BITS, rate_of
from meshsim.compute.kernels import Kernel
from meshsim.inference.service import Service
from meshsim.models.attention import chunk_products
from meshsim.models.attention_blocks import GroupedAttention, LatentAttention, LinearAttention
from meshsim.models.blocks import MLP, Experts, Layer
from meshsim.models.matrices import Matrix
from meshsim.models.operations import FLOAT, HALF, Transfer
from meshsim.models.parallelism import Parallelism, expert_tp_of


class Batch(NamedTuple):
    """That of one replica."""

    requests: int
    new: int  # the tokens that each brings: its prompt, or one
    context: int  # those that the last of them sees
    filled: float = 1.0  # the mean batch of all replicas, over this fullest one

    @property
    def tokens(self) -> int:
        return self.requests * self.new


class PricedKernel(NamedTuple):
    """A kernel, what it reads, and its time over its estimate."""

    kernel: Kernel
    reads: str  # "weights", "cache" or "overhead"
    factor: float = 1.0


Items: TypeAlias = Iterator[PricedKernel | Transfer]


def experts_touched(block: Experts, tokens: float) -> float:
    """The share of the experts that some token picks, if each picks at random.

    >>> [round(experts_touched(Experts(count=256, top_k=8), n), 3) for n in (1, 32, 256)]
    [0.031, 0.638, 1.0]
    """
    return float(1 - (1 - block.top_k / block.count) ** tokens)


class Forward:
    def __init__(self, service: Service, plan: Parallelism, batch: Batch) -> None:
        self._service = service
        self._plan = plan
        self._batch = batch
        self._software = service.software
        self._hidden = service.model.hidden
        self._tokens = batch.tokens
        self._sum = Transfer("tp", "all_reduce", HALF * batch.tokens * self._hidden)

    def embedding(self) -> Items:
        yield self._moving(2 * HALF * self._tokens * self._hidden)
        yield self._sum

    def layer(self, layer: Layer) -> Items:
        norm = self._moving(4 * HALF * self._tokens * self._hidden)  # with the residual sum
        yield from [norm] * layer.norms
        for matrix in layer.attention.matrices(self._hidden, self._plan.tp):
            yield from self._linear(matrix, self._tokens, self._service.dense_dtype)
        match layer.attention:
            case GroupedAttention() as block:
                yield from self._grouped(block)
            case LatentAttention() as block:
                yield from self._latent(block)
            case LinearAttention() as block:
                yield from self._recurrent(block)
        yield self._sum
        if isinstance(layer.mlp, Experts):
            yield from self._experts(layer.mlp)
        else:
            yield from self._mlp(layer.mlp, self._plan.tp, self._tokens, self._service.dense_dtype)
        yield self._sum

    def head(self) -> Items:
        """Only the last token of each request needs its logits."""
        requests = self._batch.requests
        words = -(-self._service.model.vocab // self._plan.tp)
        yield from self._linear(Matrix(self._hidden, words), requests, "bfloat16")
        yield Transfer("tp", "all_gather", HALF * requests * words * self._plan.tp)
        yield self._moving((HALF + FLOAT) * requests * words * self._plan.tp)  # sampling

    def _moving(self, nbytes: float) -> PricedKernel:
        moved = nbytes * self._software.elementwise_traffic
        return PricedKernel(MemoryBound(round(moved)), "overhead")

    def _linear(self, matrix: Matrix, rows: int, dtype: str, experts: int = 0) -> Items:
        """`rows` for each of so many `experts`, or for a dense matrix."""
        device = self._service.allocation.device
        copies = max(1, experts)
        is_native = BITS[dtype] < 16 and rate_of(dtype, device).dtype == dtype
        if is_native:
            moved = copies * rows * matrix.inputs * (HALF + BITS[dtype] / 8)
            cast = MemoryBound(round(moved * self._software.quantising_traffic))
            yield PricedKernel(cast, "overhead")
        elif BITS[dtype] < 16:  # only the weights are narrow, which helps while reading them limits
            ridge = rate_of("bfloat16", device).peak / (device.memory_bandwidth or math.inf)
            dtype = dtype if rows < ridge else "bfloat16"
        product = Matmul(rows, matrix.outputs, matrix.inputs, dtype, copies, BITS[dtype] < 16)
        factor = self._software.expert_factor if experts else self._software.matmul_factor
        yield PricedKernel(product, "weights", factor)

    def _attend(
        self, heads: int, width: int, kv_heads: int, window: int | None = None
    ) -> PricedKernel:
        requests, new, context, _ = self._batch
        dtype = self._service.kv_dtype
        kernel = Attention(requests, heads, new, width, kv_heads, context, True, window, dtype)
        return PricedKernel(kernel, "cache")

    def _grouped(self, block: GroupedAttention) -> Items:
        heads = block.heads // self._plan.tp
        kv_heads = block.local_kv_heads(self._plan.tp)
        # Positions, and the write to the cache; before that, any norms.
        rotate = self._moving(2 * HALF * self._tokens * (heads + 2 * kv_heads) * block.head_dim)
        if block.norms:
            yield rotate
        yield rotate
        window = block.window
        if block.chunked and self._batch.context > window:
            window = -(-window // 2)  # on average, a query is halfway through its chunk
        yield self._attend(heads, block.head_dim, kv_heads, window or None)

    def _latent(self, block: LatentAttention) -> Items:
        heads = block.heads // self._plan.tp
        cached = block.kv_rank + block.rope_dim
        yield self._moving(2 * HALF * self._tokens * (block.query_rank + cached))  # norms
        yield self._moving(2 * HALF * self._tokens * heads * 2 * block.head_dim)  # positions
        if self._batch.new > 1:
            yield self._attend(heads, block.head_dim, heads)
        else:
            # Every head meets the one cached vector, as key and as value. That is the work and the
            # traffic of twice the heads, on a key and a value that are each half as long.
            yield self._attend(2 * heads, -(-cached // 2), 1)

    def _recurrent(self, block: LinearAttention) -> Items:
        tp = self._plan.tp
        yield from [self._moving(2 * HALF * self._tokens * block.channels(tp))] * 2  # taps; norm
        if self._batch.new > 1:
            for product in chunk_products(block, self._tokens, tp).forward:
                assert isinstance(product, Matmul)
                yield PricedKernel(product, "cache")
        yield PricedKernel(MemoryBound(2 * FLOAT * self._batch.requests * block.state(tp)), "cache")

    def _mlp(self, block: MLP, parts: int, rows: int, dtype: str, experts: int = 0) -> Items:
        up, down = block.matrices(self._hidden, parts)
        yield from self._linear(up, rows, dtype, experts)
        yield self._moving(HALF * max(1, experts) * rows * (up.outputs + down.inputs))
        yield from self._linear(down, rows, dtype, experts)

    def _experts(self, block: Experts) -> Items:
        """A group of tp has all its tokens on every device, so they travel only if ep is wider."""
        plan = self._plan
        hidden = self._hidden
        replicas = max(1, plan.ep * expert_tp_of(plan) // plan.tp)
        offered = max(self._tokens, self._tokens * replicas * self._batch.filled)
        touched = math.ceil(block.count // plan.ep * experts_touched(block, offered) - 1e-9)
        rows = math.ceil(offered * block.top_k / plan.ep / touched)
        sent = HALF * -(-self._tokens // plan.tp) * block.top_k * hidden
        exchange = []
        gathers = []
        if replicas > 1:
            exchange.append(Transfer("ep", "all_to_all", sent, block))
            gathers.append(Transfer("expert_tp", "all_gather", sent * expert_tp_of(plan)))
        sort = self._moving(2 * HALF * touched * rows * hidden)
        yield from self._linear(block.matrices(hidden, plan.tp)[0], self._tokens, "bfloat16")
        yield sort
        yield from exchange + gathers
        yield from self._mlp(block.expert, expert_tp_of(plan), rows, self._service.dtype, touched)
        yield from (each._replace(collective="reduce_scatter") for each in gathers)
        yield from exchange
        yield sort
        if block.shared_width:
            yield from self._mlp(block.shared, plan.tp, self._tokens, self._service.dense_dtype)
