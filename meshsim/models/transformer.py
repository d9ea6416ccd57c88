"""The shape of a decoder-only transformer, and how many parameters that makes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from meshsim.compute.kernels import flag
from meshsim.errors import ShardingError, whole_number
from meshsim.models.attention_blocks import AttentionBlock, GroupedAttention
from meshsim.models.blocks import MLP, Experts, Layer
from meshsim.models.matrices import MAX_WIDTH

MAX_LAYERS = 4096

Block = TypeVar("Block", bound=AttentionBlock | MLP | Experts)


def undivided(whole: str, amount: int, part: str, parts: int, remedy: str) -> str:
    """Word a division that fails."""
    quotient, remainder = divmod(amount, parts)
    return (
        f"{part} does not divide {whole}: {amount:,} / {parts:,} = {quotient:,} "
        f"remainder {remainder:,}. {remedy}"
    )


def deal_layers(layers: int, chunks: int) -> list[int]:
    """As evenly as can be. The last and first chunks, with the head and embedding, go short first.

    >>> deal_layers(14, 4)
    [3, 4, 4, 3]
    """
    dealt = [-(-layers // chunks)] * chunks
    for short in range(sum(dealt) - layers):
        dealt[short - 1] -= 1
    return dealt


@dataclass(frozen=True, init=False)
class Transformer:
    """The shape of a decoder-only transformer, dense or with experts.

    Args:
        layers: How many it has.
        hidden: The width of a token between the layers.
        heads: The heads of attention.
        kv_heads: The heads of keys and values. None is as many as `heads`.
        ffn: The inner width of the MLP, or of one expert. None is 4 x hidden as in GPT or, if it is
            `gated`, about 8/3 x hidden as in Llama.
        vocab: The tokens of its vocabulary.
        gated: Whether its MLP is Llama's SwiGLU and not GPT's GELU. This also sets the defaults of
            `bias`, `dropout` and `tied`, which GPT has and Llama has not.
        experts: The experts of each layer. With 1 it is dense.
        top_k: How many of them a token goes to.
        head_dim: The width of one head. None is `hidden / heads`.
        positions: The learned position embeddings. Rotary ones need none.
        bias: Whether its matrices and norms have one.
        dropout: Whether it trains with dropout, whose masks take memory.
        tied: Whether the embedding and the output share one matrix.
        name: What reports call it.
        pattern: Layers that differ from the above, repeated until there are `layers`. What their
            blocks leave out is the model's own.
        left_out: Names what its config has and the model has not, for reports.

    Raises:
        ShardingError: If a size is no whole number in range, or sizes do not divide.

    Example:
        >>> Transformer(layers=12, hidden=768, heads=12, vocab=50257, positions=1024).parameters
        124439808
        >>> local = Layer(GroupedAttention(window=128))
        >>> mixed = Transformer(4, 512, 8, vocab=1000, pattern=[local, Layer()])
        >>> [layer.attention.window for layer in mixed.stack]
        [128, 0, 128, 0]
    """

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    gated: bool
    experts: int
    top_k: int
    head_dim: int
    positions: int
    bias: bool
    dropout: bool
    tied: bool
    name: str = field(compare=False)
    pattern: tuple[Layer, ...] = field(repr=False, hash=False)
    left_out: tuple[str, ...] = field(compare=False, repr=False)

    def __init__(
        self,
        layers: int,
        hidden: int,
        heads: int,
        kv_heads: int | None = None,
        ffn: int | None = None,
        *,
        vocab: int,
        gated: bool = False,
        experts: int = 1,
        top_k: int = 1,
        head_dim: int | None = None,
        positions: int = 0,
        bias: bool | None = None,
        dropout: bool | None = None,
        tied: bool | None = None,
        name: str = "transformer",
        pattern: Sequence[Layer] = (),
        left_out: Sequence[str] = (),
    ) -> None:
        def keep(what: str, value: object, low: int = 1, high: int = MAX_WIDTH) -> None:
            self.__dict__[what] = whole_number(value, what, ShardingError, low, high)

        self.__dict__.update(name=str(name), gated=flag(gated, "gated", ShardingError))
        for what, given in {"bias": bias, "dropout": dropout, "tied": tied}.items():
            chosen = not self.gated if given is None else given
            self.__dict__[what] = flag(chosen, what, ShardingError)
        keep("layers", layers, high=MAX_LAYERS)
        keep("hidden", hidden)
        keep("heads", heads)
        keep("kv_heads", heads if kv_heads is None else kv_heads)
        usual_ffn = 256 * -(-self.hidden // 96) if self.gated else 4 * self.hidden
        keep("ffn", usual_ffn if ffn is None else ffn)
        keep("vocab", vocab)
        keep("experts", experts)
        keep("top_k", top_k, high=self.experts)
        keep("positions", positions, low=0)
        if head_dim is None and self.hidden % self.heads:
            remedy = "Change one of them, or give head_dim."
            raise ShardingError(undivided("hidden", self.hidden, "heads", self.heads, remedy))
        keep("head_dim", self.hidden // self.heads if head_dim is None else head_dim)
        self.__dict__.update(pattern=self._shortest(pattern), left_out=tuple(left_out))
        for layer in self._kinds:
            _check(layer)

    @cached_property
    def stack(self) -> tuple[Layer, ...]:
        """Every layer in order, with all its sizes filled in."""
        filled = [self._filled(layer) for layer in self.pattern or [self._plain]]
        return tuple(itertools.islice(itertools.cycle(filled), self.layers))

    @cached_property
    def parameters(self) -> int:
        """How many parameters it has in all."""
        return self._parameters_with("count")

    @property
    def active_parameters(self) -> int:
        """How many one token uses: of each layer's experts, only `top_k`."""
        return self._parameters_with("top_k")

    def flops_per_token(self, seq: int, causal: bool = False) -> int:
        """Count the matmul FLOPs of a forward and a backward pass, without recomputation.

        Args:
            seq: The tokens of a sequence.
            causal: Whether only the scores that the mask leaves count, as in `Step.mfu`. Many
                papers count them all.

        Returns:
            The FLOPs for one token.

        Raises:
            ShardingError: If `seq` is no whole number above 0.
        """
        seq = whole_number(seq, "seq", ShardingError)
        products = float(self.hidden * self.vocab)
        for layer, times in self._kinds.items():
            blocks = [(layer.attention, 1), (layer.mlp, 1)]
            if isinstance(layer.mlp, Experts):
                blocks.append((layer.mlp.expert, layer.mlp.top_k))
            weights = sum(
                n * each.inputs * each.outputs
                for block, n in blocks
                for each in block.matrices(self.hidden, 1)
            )
            products += times * (weights + layer.attention.mixing(seq, causal))
        return round(6 * products)

    @cached_property
    def _kinds(self) -> dict[Layer, int]:
        """The distinct layers in order of appearance, and how many there are of each."""
        return dict(Counter(self.stack))

    @cached_property
    def _kind_of(self) -> tuple[int, ...]:
        """By layer, its place among those."""
        places = {layer: place for place, layer in enumerate(self._kinds)}
        return tuple(places[layer] for layer in self.stack)

    @cached_property
    def _routed(self) -> tuple[Experts, ...]:
        """Its distinct blocks of experts."""
        return tuple(dict.fromkeys(x.mlp for x in self._kinds if isinstance(x.mlp, Experts)))

    @property
    def _plain(self) -> Layer:
        return Layer(mlp=Experts() if self.experts > 1 else MLP())

    def _shortest(self, pattern: Sequence[Layer]) -> tuple[Layer, ...]:
        """One round of it, or nothing if its layers are the plain one."""
        layers = tuple(pattern) if isinstance(pattern, Iterable) else (None,)
        if not all(isinstance(layer, Layer) for layer in layers):
            raise ShardingError(f"pattern must be a list of Layers, not {pattern!r}.")
        if {self._filled(layer) for layer in set(layers)} <= {self._filled(self._plain)}:
            return ()
        size = len(layers)
        periods = (n for n in range(1, size + 1) if not size % n and layers[n:] == layers[:-n])
        return layers[: next(periods)]

    def _filled(self, layer: Layer) -> Layer:
        sizes = {"width": self.ffn, "count": self.experts, "output_bias": self.bias}
        own: dict[str, Any] = vars(self) | sizes

        def filled(block: Block) -> Block:
            missing = (k for k, v in vars(block).items() if not v and v is not False and k in own)
            return replace(block, **{name: own[name] for name in missing})

        mlp = filled(layer.mlp)
        if isinstance(mlp, Experts) and mlp.count == 1:
            mlp = replace(mlp.expert, width=mlp.width + mlp.shared_width)
        return Layer(filled(layer.attention), mlp, layer.norms)

    def _parameters_with(self, experts: str) -> int:
        total = embedding_parameters(self, 1) + head_parameters(self, tp=1, pp=1)
        for layer, times in self._kinds.items():
            routed = getattr(layer.mlp, experts, 0) * expert_parameters(self, layer, 1)
            total += times * (dense_parameters(self, layer, 1) + routed)
        return total


def _check(layer: Layer) -> None:
    attention, mlp = layer.attention, layer.mlp
    if isinstance(attention, GroupedAttention) and attention.heads % attention.kv_heads:
        remedy = "Each key-value head must serve as many heads as the others."
        raise ShardingError(
            undivided("heads", attention.heads, "kv_heads", attention.kv_heads, remedy)
        )
    if isinstance(mlp, Experts):
        whole_number(mlp.top_groups, "top_groups", ShardingError, 1, mlp.groups)
        if mlp.count % mlp.groups:
            remedy = "Each group must have as many as the others."
            raise ShardingError(undivided("experts", mlp.count, "groups", mlp.groups, remedy))
        open_to_a_token = mlp.count // mlp.groups * mlp.top_groups
        whole_number(mlp.top_k, "top_k", ShardingError, 1, open_to_a_token)


def norm_parameters(model: Transformer) -> int:
    """Of one norm as wide as the model."""
    return model.hidden * (1 + model.bias)


def unsplit_parameters(model: Transformer, layer: Layer) -> int:
    """The part of a layer that every device of tp holds whole."""
    attention, mlp = (block.matrices(model.hidden, 1) for block in (layer.attention, layer.mlp))
    whole = sum(each.parameters for each in attention + mlp if not each.split)
    biases = (bool(attention[-1].bias) + bool(layer.mlp.bias)) * model.hidden
    return layer.norms * norm_parameters(model) + whole + biases


def dense_parameters(model: Transformer, layer: Layer, tp: int) -> int:
    """What one of `tp` devices holds of the part of a layer that every token goes through."""
    matrices = layer.attention.matrices(model.hidden, tp) + layer.mlp.matrices(model.hidden, tp)
    vectors = layer.attention.vectors(tp) + layer.norms * norm_parameters(model)
    routing = layer.mlp.router_vectors if isinstance(layer.mlp, Experts) else 0
    return sum(each.parameters for each in matrices) + vectors + routing


def expert_parameters(model: Transformer, layer: Layer, tp: int) -> int:
    """What one of `tp` devices holds of one routed expert, or 0 if the layer has none."""
    if not isinstance(layer.mlp, Experts):
        return 0
    return sum(each.parameters for each in layer.mlp.expert.matrices(model.hidden, tp))


def vocabulary_parameters(model: Transformer, tp: int) -> int:
    """What one of `tp` devices holds of the vocabulary's matrix, padded until it splits evenly."""
    return -(-model.vocab // tp) * model.hidden


def embedding_parameters(model: Transformer, tp: int) -> int:
    """What one of `tp` devices holds of the embeddings of tokens and positions."""
    return vocabulary_parameters(model, tp) + model.positions * model.hidden


def head_parameters(model: Transformer, tp: int, pp: int) -> int:
    """What one of `tp` devices holds of the last norm and the output's matrix."""
    if model.tied and pp == 1:  # on a single stage, the head uses the embedding's own matrix
        return norm_parameters(model)
    return vocabulary_parameters(model, tp) + norm_parameters(model)


def distinct_layers(model: Transformer) -> dict[Layer, int]:
    """In order of appearance, and how many there are of each."""
    return model._kinds


def layer_kinds(model: Transformer) -> tuple[int, ...]:
    """By layer, its place among the distinct ones."""
    return model._kind_of


def expert_blocks(model: Transformer) -> tuple[Experts, ...]:
    """Its distinct blocks of experts. A dense model has none."""
    return model._routed
