"""What one device does for each kind of attention, forward and backward.

The tensors that are saved are those that Korthikanti et al. (2022) count in their section 4.
"""

from meshsim.compute import Attention
from meshsim.models.attention_blocks import (
    AttentionBlock,
    GroupedAttention,
    LatentAttention,
    LinearAttention,
)
from meshsim.models.operations import FLOAT, HALF, Op, Overlap, Transfer, chain, matmul, recomputed
from meshsim.models.share import Share

CHUNK = 64  # linear attention takes so many tokens at a time


def attention(share: Share, block: AttentionBlock) -> tuple[Op, int]:
    """Its operations, and the bytes that selective recomputation brings back."""
    if isinstance(block, LinearAttention):
        return _linear(share, block), 0
    core = _core(share, block)
    rebuilt = 0
    if share.plan.recompute == "selective" and share.software.selective == "attention":
        rebuilt = core.saved
        core = recomputed(core, saved=0)
    if isinstance(block, LatentAttention):
        return _latent(share, block, core), rebuilt
    return _grouped(share, block, core), rebuilt


def _grouped(share: Share, block: GroupedAttention, core: Op) -> Op:
    into, out = block.matrices(share.model.hidden, share.plan.tp)
    keys = block.local_kv_heads(share.plan.tp) * block.head_dim
    norms = share.elementwise(share.tokens * (out.inputs + keys), 4, 6, saved=HALF)
    return chain(
        share.tp.columns(share.linear(share.tokens, into), share.nbytes),
        norms if block.norms else Op(),
        share.elementwise(share.tokens * into.outputs, 4, 4, saved=HALF),  # split into heads
        _along_cp(share, core, 2 * keys),
        share.elementwise(share.tokens * out.inputs, 4 + 2 * block.gate, 4, saved=HALF),
        share.tp.rows(share.linear(share.tokens, out), share.nbytes),
    )


def _latent(share: Share, block: LatentAttention, core: Op) -> Op:
    """In training, the short vector is made into whole keys and values for each head."""
    down, *ups, out = block.matrices(share.model.hidden, share.plan.tp)
    tokens = share.tokens
    heads = block.heads // share.plan.tp
    keys = heads * 2 * block.head_dim
    return chain(
        share.linear(share.own_tokens, down),
        share.elementwise(share.own_tokens * down.outputs, 4, 6, saved=HALF + share.operand),
        *(share.tp.columns(share.linear(tokens, up), HALF * tokens * up.inputs) for up in ups),
        share.elementwise(tokens * (ups[0].outputs + keys), 4, 4, saved=HALF),
        _along_cp(share, core, keys),
        share.elementwise(tokens * out.inputs, 4, 4, saved=HALF),
        share.tp.rows(share.linear(tokens, out), share.nbytes),
    )


def _linear(share: Share, block: LinearAttention) -> Op:
    """Within a chunk it is attention. From one chunk to the next it carries its state."""
    plan = share.plan
    tokens = share.tokens
    into, out = block.matrices(share.model.hidden, plan.tp)
    states = (
        Transfer("cp", "all_gather", FLOAT * plan.microbatch * block.state(plan.tp) * plan.cp),
    )
    return chain(
        share.tp.columns(share.linear(tokens, into), share.nbytes),
        share.elementwise(tokens * block.channels(plan.tp), 4, 6, saved=2 * HALF),  # convolution
        Op(states, states),
        chunk_products(block, tokens, plan.tp),
        share.elementwise(tokens * out.inputs, 6, 10, saved=2 * HALF + share.operand),  # gated norm
        share.tp.rows(share.linear(tokens, out), share.nbytes),
    )


def chunk_products(block: LinearAttention, tokens: int, tp: int) -> Op:
    """Two rounds of attention within each chunk, and three products with the state."""
    chunks = -(-tokens // CHUNK) * block.heads // tp
    scores = matmul(CHUNK, block.key_dim, CHUNK, chunks)
    values = matmul(CHUNK, CHUNK, block.value_dim, chunks)
    return chain(
        *[scores, values] * 2, *[matmul(CHUNK, block.key_dim, block.value_dim, chunks)] * 3
    )


def _along_cp(share: Share, core: Op, width: int) -> Op:
    """Queries stay where they are, and meet the keys and values of the whole sequence."""
    nbytes = HALF * share.plan.microbatch * share.seq * width
    gather, scatter = ((Transfer("cp", c, nbytes),) for c in ("all_gather", "reduce_scatter"))
    backward = Overlap(gather, core.backward, scatter)
    return Op((Overlap(gather, core.forward),), (backward,), core.saved)


def _core(share: Share, block: GroupedAttention | LatentAttention) -> Op:
    plan = share.plan
    width = block.head_dim
    heads = block.heads // plan.tp
    rows = share.seq // plan.cp
    if not share.software.flash_attention:
        return _unfused(share, plan.microbatch * heads, rows, width)
    # Along cp, a device has early and late queries, which cost what the middle ones do.
    kv_heads = heads
    keys = (share.seq + rows) // 2
    window = None
    if isinstance(block, GroupedAttention):
        kv_heads = block.local_kv_heads(plan.tp)
        if 0 < block.window < share.seq:  # then each query is taken to see what the mean one does
            window = max(1, round(block.mean_keys(share.seq)))
            keys = rows + window - 1
    shape = plan.microbatch, heads, rows, width, kv_heads, keys, True, window
    forward, backward = (
        (Attention(*shape, backward=back, portable=share.software.portable_attention),)
        for back in (False, True)
    )
    return Op(forward, backward, saved=FLOAT * share.tokens * heads)


def _unfused(share: Share, heads: int, rows: int, width: int) -> Op:
    """Every score is written to memory, masked or not."""
    scores = heads * rows * share.seq
    return chain(
        matmul(rows, width, share.seq, heads),
        share.elementwise(scores, 4, 6, saved=HALF),  # softmax
        share.elementwise(scores, 5, 5, saved=HALF + 1) if share.model.dropout else Op(),
        matmul(rows, share.seq, width, heads),
    )
