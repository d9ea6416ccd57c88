"""The parts of a model as one device runs them: the embedding, each kind of layer, and the head."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from meshsim.compute import Attention, Matmul
from meshsim.models.attention import attention
from meshsim.models.blocks import Experts, Layer
from meshsim.models.matrices import Matrix
from meshsim.models.mlps import mlp
from meshsim.models.operations import (
    FLOAT,
    HALF,
    Item,
    Op,
    Overlap,
    Pass,
    Transfer,
    chain,
    changed,
    in_order,
    recomputed,
    settled,
    settled_around,
    split,
)
from meshsim.models.parallelism import Parallelism, expert_tp_of, group_sizes
from meshsim.models.share import Recipe, Share
from meshsim.models.software import Software, gradient_itemsize, overlapped
from meshsim.models.transformer import (
    dense_parameters,
    embedding_parameters,
    expert_parameters,
    head_parameters,
)

# The kinds of pass. A backward one is whole, or split into the last two.
FORWARD, BACKWARD, OF_INPUT, OF_WEIGHTS = range(4)


class Weights(NamedTuple):
    """Numbers of parameters. Experts are counted apart where other devices share them."""

    shared: int
    experts: int = 0

    def sync(
        self, collective: str, itemsize: float, groups: tuple[str, str] = ("dp", "expert_dp")
    ) -> tuple[Transfer, ...]:
        """Move them, or their gradients, among the devices that share them."""
        kinds = zip(self, groups, strict=True)
        return tuple(Transfer(among, collective, round(itemsize * n)) for n, among in kinds if n)

    def shards(self, sizes: Mapping[str, int]) -> "Weights":
        """One device's part, when the devices that hold the same weights split them."""
        return Weights(-(-self.shared // sizes["dp"]), -(-self.experts // sizes["expert_dp"]))


@dataclass(frozen=True, eq=False)
class Part:
    """The embedding, a layer or the head, on one device."""

    name: str
    passes: tuple[Pass, ...]  # by kind: the first two, or all four
    counts: tuple[int, ...]  # of the kernels and transfers in each
    routing: tuple[float, ...]  # the host's seconds for each, beside those to issue them
    weights: Weights
    saved: int
    rebuilt: int  # further bytes that it holds during the backward pass

    def issuing(self, software: Software) -> list[float]:
        """The seconds that the host needs for each pass."""
        both = zip(self.counts, self.routing, strict=False)
        return [count * float(software.host_time) + routing for count, routing in both]


class Parts:
    """The embedding is first, and the head last. Between them is each kind of layer."""

    def __init__(self, recipe: Recipe, plan: Parallelism) -> None:
        self.share = share = Share(recipe, plan)
        model = recipe.model
        self._plan = plan
        self._software = recipe.software
        self._sizes = group_sizes(plan)
        self._overlap = overlapped(recipe.software)
        self._splits = plan.pp > 1 and plan.schedule in ("zero_bubble", "dualpipe")
        if self._splits and plan.schedule == "dualpipe" and plan.overlap is None:
            self._overlap = (*self._overlap, "ep")  # which is what DualPipe is for
        head = head_parameters(model, plan.tp, plan.pp)
        embedding = embedding_parameters(model, plan.tp)
        logits = share.tokens * -(-model.vocab // plan.tp)
        loss = round(logits * (recipe.software.logit_bytes - FLOAT))
        self.plain = (
            self._part("embedding", self._embedding(), Weights(embedding)),
            *map(self._layer, model._kinds),
            self._part("head", self._head(), Weights(head), loss),
        )
        self._by_zero = dict.fromkeys((0, 1), self.plain)

    def under(self, zero: int) -> tuple[Part, ...]:
        """With the transfers that a stage of ZeRO adds to every pass."""
        if zero not in self._by_zero:
            self._by_zero[zero] = tuple(self._with_zero(part, zero) for part in self.plain)
        return self._by_zero[zero]

    @cached_property
    def buffers(self) -> int:
        """Each axis has two for its largest transfer: one is being filled while one is read."""
        largest = {"pp": self.share.nbytes // self._plan.tp * (self._plan.pp > 1)}
        for part in self.plain:
            for item in in_order(part.passes[FORWARD]):
                if isinstance(item, Transfer):
                    largest[item.axis] = max(item.nbytes, largest.get(item.axis, 0))
        return 2 * sum(largest.values())

    def _layer(self, layer: Layer) -> Part:
        share = self.share
        plan = self._plan
        model = share.model
        mixer, rebuilt = attention(share, layer.attention)
        after = (layer.norms - 2) // 2
        op = chain(
            share.residual(mixer, after),
            share.residual(mlp(share, layer.mlp), layer.norms - 2 - after),
        )
        if plan.recompute == "full":
            rebuilt = op.saved
            op = recomputed(op, saved=HALF * share.elements)
        elif plan.recompute == "selective" and self._software.selective == "matmuls":
            op, rebuilt = _half_recomputed(op, HALF * share.elements)
        factor = self._software.activation_factor
        op = op._replace(saved=round(op.saved * factor))
        rebuilt = round(rebuilt * factor)
        shared = dense_parameters(model, layer, plan.tp)
        if not isinstance(layer.mlp, Experts):
            return self._part("layer", op, Weights(shared), rebuilt)
        if "ep" in self._overlap:
            op = Op(_beside_tokens(op.forward), _beside_tokens(op.backward), op.saved)
        routed = layer.mlp.count // plan.ep * expert_parameters(model, layer, expert_tp_of(plan))
        is_apart = plan.ep > 1 or expert_tp_of(plan) != plan.tp
        weights = Weights(shared, routed) if is_apart else Weights(shared + routed)
        launches = layer.mlp.count // plan.ep * float(self._software.expert_time)
        routing = float(self._software.routing_time) + launches
        return self._part("layer", op, weights, rebuilt, routing)

    def _embedding(self) -> Op:
        """Each device of tp looks up the tokens in its part of the vocabulary."""
        share = self.share
        lookup = share.elementwise(share.nbytes // HALF, 4, 4)
        return share.tp._replace(narrowing=1).rows(lookup, share.nbytes)

    def _head(self) -> Op:
        share = self.share
        words = -(-share.model.vocab // self._plan.tp)
        logits = share.linear(share.tokens, Matrix(share.model.hidden, words), narrow=False)
        # In float32: a cast, a maximum, a subtraction, an exponential, a sum and a division.
        loss = share.elementwise(share.tokens * words, 38, 14, saved=FLOAT)
        # Three numbers for each token: the largest logit, the target's, and the sum.
        totals = Op((Transfer("tp", "all_reduce", FLOAT * share.tokens),) * 3)
        logits = share.tp._replace(narrowing=1).columns(logits, share.nbytes)
        return chain(share.norm(), logits, loss, totals)

    def _part(
        self, name: str, op: Op, weights: Weights, rebuilt: int = 0, routing: float = 0.0
    ) -> Part:
        given = op.forward, op.backward, *(split(op.backward) if self._splits else ())
        passes = tuple(settled(each, self._sizes, self._overlap) for each in given)
        counts = tuple(len([*in_order(each)]) for each in passes)
        routings = routing, routing, routing, 0.0
        return Part(name, passes, counts, routings, weights, op.saved, rebuilt)

    def _with_zero(self, part: Part, zero: int) -> Part:
        """A device that keeps no whole gradients, or weights, must move them in every pass.

        Under overlap, a part's own gather stands for the next one's, which runs beside it.
        """
        itemsize = self.share.operand if part.name == "layer" else HALF
        gather = part.weights.sync("all_gather", itemsize) if zero == 3 else ()
        reduce = part.weights.sync("reduce_scatter", gradient_itemsize(self._software))
        around = (gather, ()), (gather, reduce), (gather, ()), ((), reduce)
        passes = []
        counts = []
        for work, count, (before, after) in zip(part.passes, part.counts, around, strict=False):
            whole = Overlap(before, work, after, trails=bool(after))
            passes.append(settled_around(work, whole, self._sizes, self._overlap))
            counts.append(count + sum(self._sizes[each.among] > 1 for each in before + after))
        return replace(part, passes=tuple(passes), counts=tuple(counts))


def _half_recomputed(layer: Op, inputs: int) -> tuple[Op, int]:
    """Keep the results of fused attention and of half the matmuls, and work out the rest again."""
    kept = inputs

    def redone(item: Item) -> Pass:
        nonlocal kept
        if isinstance(item, Attention):
            kept += HALF * item.batch * item.heads * item.seq * item.head_dim
            return ()
        if isinstance(item, Matmul):
            kept += HALF * item.batch * item.m * (item.n // 2)
            return (replace(item, n=item.n - item.n // 2),)
        return (item,)

    backward = changed(layer.forward, redone) + layer.backward
    kept = min(kept, layer.saved)
    return Op(layer.forward, backward, kept), layer.saved - kept


def _beside_tokens(items: Pass) -> Pass:
    """One microbatch's tokens travel while another is worked on. Here one stands for both."""
    sends = tuple(each for each in items if isinstance(each, Transfer) and each.routing)
    return (Overlap(sends, tuple(each for each in items if each not in sends)),)
