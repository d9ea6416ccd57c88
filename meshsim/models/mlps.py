"""What one device does for a dense MLP and for experts, forward and backward."""

import math

from meshsim.models.blocks import MLP, Experts
from meshsim.models.operations import HALF, Op, Splitting, Transfer, chain
from meshsim.models.parallelism import expert_tp_of
from meshsim.models.share import Share


def mlp(share: Share, block: MLP | Experts) -> Op:
    if isinstance(block, Experts):
        return _experts(share, block)
    return _dense(share, block, share.tp, share.plan.tp, share.tokens)


def _dense(
    share: Share, block: MLP, splitting: Splitting, parts: int, tokens: int, copies: int = 1
) -> Op:
    """`copies` of it, each cut into `parts`, and with the `tokens` dealt evenly among them."""
    up, down = block.matrices(share.model.hidden, parts)
    each = -(-tokens // copies)
    nbytes = HALF * tokens * share.model.hidden
    ups = 2 if block.gated else 1
    forward = HALF * (ups + 1)
    backward = HALF * (2 * ups + 1 + bool(block.bias))
    return chain(
        splitting.columns(share.linear(each, up, copies), nbytes),
        share.elementwise(tokens * down.inputs, forward, backward, HALF * ups + share.operand),
        splitting.rows(share.linear(each, down, copies), nbytes),
    )


def _experts(share: Share, block: Experts) -> Op:
    """Every device waits for the fullest, so all are priced with as many tokens as that one."""
    plan = share.plan
    hidden = share.model.hidden
    parts = expert_tp_of(share.plan)
    # Without sequence parallelism the devices of tp all have the same tokens. If they split each
    # expert too, that is as it should be. If not, they deal the tokens out, and gather the results.
    deals = not plan.sequence_parallel and parts != plan.tp
    tokens = -(-share.tokens // plan.tp) if deals else share.own_tokens
    gather = (Transfer("tp", "all_gather", share.nbytes),) if deals else ()
    splitting = share.tp._replace(among="expert_tp", by_sequence=plan.sequence_parallel or deals)

    received = math.ceil(tokens * block.top_k * imbalance_of(block, plan.ep, share.imbalance))
    send = (Transfer("ep", "all_to_all", HALF * received * hidden, block),)
    rows = received * (parts if splitting.by_sequence else 1)
    router = block.matrices(hidden, plan.tp)[0]
    return chain(
        Op((), gather),
        share.linear(tokens, router, narrow=False),
        share.elementwise(received * hidden, 4, 4, saved=share.operand),  # sort by expert
        Op(send, send),
        _dense(share, block.expert, splitting, parts, rows, block.count // plan.ep),
        Op(send, send),
        share.elementwise(received * hidden, 4, 6),  # weigh, and add up
        Op(gather),
        mlp(share, block.shared) if block.shared_width else Op(),
    )


def imbalance_of(block: Experts, ep: int, wanted: float) -> float:
    """No device can get more than every token for each of its experts, or than all there are."""
    return min(wanted, ep, block.count / block.top_k)


def nodes_reached(block: Experts, nodes: int) -> float:
    """How many of the `nodes` that hold its experts a token goes to, if it picks at random.

    >>> round(nodes_reached(Experts(count=256, top_k=8), 8), 2)
    5.29
    >>> round(nodes_reached(Experts(count=256, top_k=8, groups=8, top_groups=4), 8), 2)
    3.63
    """
    groups = max(1, block.groups // nodes)  # those that one node has experts of
    each = block.count // (nodes * groups)
    allowed = block.count // block.groups * block.top_groups
    missed = sum(
        math.comb(groups, open_here)
        * math.comb(block.groups - groups, block.top_groups - open_here)
        * math.comb(max(0, allowed - open_here * each), block.top_k)
        for open_here in range(min(groups, block.top_groups) + 1)
    )
    ways = math.comb(block.groups, block.top_groups) * math.comb(allowed, block.top_k)
    return nodes * (1 - missed / ways)
