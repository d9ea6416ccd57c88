"""Each family of Hugging Face config, as a short mapping onto blocks.

The defaults and the meanings of keys are those of the transformers library, at version 5.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from meshsim.errors import FormatError, ShardingError
from meshsim.models.attention_blocks import (
    AttentionBlock,
    GroupedAttention,
    LatentAttention,
    LinearAttention,
)
from meshsim.models.blocks import MLP, Experts, Layer
from meshsim.models.configs import Config, extras
from meshsim.models.gpt_families import gpt2, mpt
from meshsim.models.model_types import DEFAULTS, LANGUAGE_PARTS
from meshsim.models.transformer import Transformer

Reader: TypeAlias = Callable[[Config], Transformer]

_FULL = "full_attention"
_SLIDING = "sliding_attention"


def from_config(given: object, where: str) -> Transformer:
    if not isinstance(given, Mapping) or "model_type" not in given:
        raise FormatError(f'{where} is not a Hugging Face config: it lacks "model_type".')
    try:
        kind, language = _language_part(given)
        config = Config(language, DEFAULTS.get(kind, {}))
        if kind not in DEFAULTS:
            features = config.unread(blocks=False)
            raise FormatError(
                f"a {kind} model has {features}, which meshsim does not model."
                if features
                else f"the model_type {kind!r} is not one of {', '.join(DEFAULTS)}, so its layers "
                "are not modelled. Describe the model with Transformer(...)."
            )
        model = _READERS.get(DEFAULTS[kind].get("family", ""), _llama)(config)
        if features := config.unread():
            raise FormatError(f"it has {features}, which is not modelled for a {kind} model.")
        return replace(
            model, name=str(given["model_type"]), left_out=tuple(extras(given, language))
        )
    except (FormatError, ShardingError) as error:
        raise FormatError(f"{where}: {error}") from None


def _language_part(given: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """The head belongs to the whole model, so the outer config says whether it is tied."""
    kind = str(given["model_type"])
    inner = Config(given, {}).section("text_config")
    kind = str(inner.get("model_type", LANGUAGE_PARTS.get(kind, kind)))
    tied = {key: given[key] for key in ("tie_word_embeddings",) if key in given}
    return kind, {**(inner or given), **tied}


def _assembled(
    c: Config,
    attention: Sequence[AttentionBlock],
    mlps: Sequence[MLP | Experts],
    norms: int = 2,
    **own: Any,
) -> Transformer:
    """A model with Llama's keys for its sizes. Where it has experts, `ffn` is their width."""
    routed = next((each for each in mlps if isinstance(each, Experts)), None)
    if routed:
        own = {"ffn": routed.width, "experts": routed.count, "top_k": routed.top_k} | own
    heads = c.size("num_attention_heads")
    rates = ("attention_dropout", "resid_pdrop")
    sizes: dict[str, Any] = {
        "ffn": own.get("ffn") or c.size("intermediate_size"),
        "kv_heads": c.size("num_key_value_heads", heads),
        "head_dim": c.optional("head_dim") or None,
        "gated": True,
        "dropout": any(map(c.number, (*rates, "hidden_dropout"))),
        "tied": c.flag("tie_word_embeddings"),
    } | own
    inherited: dict[str, Any] = {"width": 0, "count": 0, "top_k": 0}
    pattern = [
        Layer(block, replace(mlp, **inherited) if isinstance(mlp, Experts) else mlp, norms)
        for block, mlp in zip(attention, mlps, strict=True)
    ]
    shape = len(pattern), c.size("hidden_size"), heads
    return Transformer(*shape, vocab=c.size("vocab_size"), pattern=pattern, **sizes)


def _grouped(c: Config) -> GroupedAttention:
    heads = c.size("num_attention_heads")
    bias = c.flag("attention_bias")
    width = c.optional("head_dim") or c.size("hidden_size") // heads
    normed = (
        heads + c.size("num_key_value_heads", heads) if c.get("qk_norm_type") == "per_layer" else 2
    )
    return GroupedAttention(
        bias=bias or c.flag("qkv_bias"),
        output_bias=bias and c.flag("attention_output_bias", True),
        norms=c.flag("use_qk_norm") * normed * width,
        sinks=c.flag("attention_sinks"),
    )


def _windowed(c: Config, full: GroupedAttention) -> list[GroupedAttention]:
    """A window may hold in all layers, from some layer on, or in all but each n-th."""
    window = c.flag("use_sliding_window", True) * c.optional("sliding_window")
    first = c.optional("max_window_layers")
    period = c.optional("sliding_window_pattern")
    slides = [(i + 1) % period > 0 if period else i >= first for i in c.layers()]
    if period and first:  # in Qwen2-MoE, that key counts the layers that may have one
        slides[first:] = [False] * len(slides[first:])
    blocks = {_FULL: full, _SLIDING: replace(full, window=window)}
    usual = [_SLIDING if each else _FULL for each in slides]
    return [blocks[kind] for kind in c.by_layer("layer_types", usual, blocks)]


def _dense(c: Config, key: str | None = None) -> MLP:
    """With no key, it is as wide as the model's `ffn`."""
    return MLP(width=c.size(key) if key else 0, bias=c.flag("mlp_bias") or None)


def _experts(c: Config, width: str = "moe_intermediate_size", **rest: Any) -> Experts:
    count = c.size("num_experts")
    top_k = c.size("num_experts_per_tok")
    return Experts(count=count, top_k=top_k, width=c.size(width), **rest)


def _llama(c: Config) -> Transformer:
    mlps = [_dense(c)] * len(c.layers())
    return _assembled(c, _windowed(c, _grouped(c)), mlps, c.size("norms_in_a_layer", 2))


def _mixtral(c: Config) -> Transformer:
    if 0 in (c.listed("attn_type_list") or []):
        raise FormatError('lightning attention ("attn_type_list") is not modelled.')
    bias = c.flag("expert_bias")
    experts = _experts(c, "intermediate_size", bias=bias or None)
    experts = replace(experts, router_vectors=bias * experts.count)
    return _assembled(c, _windowed(c, _grouped(c)), [experts] * len(c.layers()))


def _qwen_mlps(c: Config) -> list[MLP | Experts]:
    if not c.optional("num_experts"):
        return [_dense(c) for _ in c.layers()]
    shared = c.optional("shared_expert_intermediate_size")
    experts = _experts(c, shared_width=shared, router_vectors=bool(shared) * c.size("hidden_size"))
    dense = c.listed("mlp_only_layers") or []
    step = c.size("decoder_sparse_step", 1)
    return [
        _dense(c, "intermediate_size") if i in dense or (i + 1) % step else experts
        for i in c.layers()
    ]


def _qwen_moe(c: Config) -> Transformer:
    return _assembled(c, _windowed(c, _grouped(c)), _qwen_mlps(c))


def _qwen_next(c: Config) -> Transformer:
    blocks: dict[str, AttentionBlock] = {
        _FULL: replace(_grouped(c), gate=c.flag("attn_output_gate", True)),
        "linear_attention": LinearAttention(
            heads=c.size("linear_num_value_heads"),
            key_heads=c.size("linear_num_key_heads"),
            key_dim=c.size("linear_key_head_dim"),
            value_dim=c.size("linear_value_head_dim"),
            taps=c.size("linear_conv_kernel_dim"),
        ),
    }
    period = c.size("full_attention_interval", 4)
    usual = ["linear_attention" if (i + 1) % period else _FULL for i in c.layers()]
    attention = [blocks[kind] for kind in c.by_layer("layer_types", usual, blocks)]
    return _assembled(c, attention, _qwen_mlps(c))


def _deepseek_mlps(c: Config) -> list[MLP | Experts]:
    groups = 1 if c.get("topk_method") == "greedy" else c.size("n_group", 1)
    shared = c.optional("n_shared_experts") * c.size("moe_intermediate_size")
    limit = min(groups, c.size("topk_group", groups))
    blocks: dict[str, MLP | Experts] = {
        "dense": _dense(c, "intermediate_size"),
        "sparse": _experts(c, shared_width=shared, groups=groups, top_groups=limit),
    }
    first = c.optional("first_k_dense_replace")
    period = c.size("moe_layer_freq", 1)
    usual = ["dense" if i < first or i % period else "sparse" for i in c.layers()]
    return [blocks[kind] for kind in c.by_layer("mlp_layer_types", usual, blocks)]


def _deepseek(c: Config) -> Transformer:
    latent = LatentAttention(
        kv_rank=c.size("kv_lora_rank"),
        query_rank=c.optional("q_lora_rank"),
        key_dim=c.size("qk_nope_head_dim"),
        rope_dim=c.optional("qk_rope_head_dim"),
        value_dim=c.size("v_head_dim"),
        bias=c.flag("attention_bias"),
    )
    if c.get("sliding_window"):
        raise FormatError('a "sliding_window" on latent attention is not modelled.')
    attention = [latent for _ in c.by_layer("layer_types", [_FULL] * len(c.layers()), [_FULL])]
    return _assembled(c, attention, _deepseek_mlps(c), head_dim=latent.key_dim + latent.rope_dim)


def _glm_moe(c: Config) -> Transformer:
    return _assembled(c, _windowed(c, _grouped(c)), _deepseek_mlps(c))


def _llama4(c: Config) -> Transformer:
    full = replace(_grouped(c), norms=0)  # its norms have no parameters
    chunked = replace(full, window=c.optional("attention_chunk_size"), chunked=True)
    blocks = {_FULL: full, "chunked_attention": chunked}
    period = c.size("no_rope_layer_interval", 4)
    rotates = c.by_layer("no_rope_layers", [(i + 1) % period > 0 for i in c.layers()], (0, 1))
    kinds = c.by_layer(
        "layer_types", ["chunked_attention" if x else _FULL for x in rotates], blocks
    )
    step = c.size("interleave_moe_layer_step", 1)
    routed = c.listed("moe_layers")
    sparse = c.layers()[step - 1 :: step] if routed is None else routed
    mlps: list[MLP | Experts] = [
        _experts(c, "intermediate_size", shared_width=c.size("intermediate_size"))
        if i in sparse
        else _dense(c, "intermediate_size_mlp")
        for i in c.layers()
    ]
    return _assembled(c, [blocks[kind] for kind in kinds], mlps)


def _gemma4(c: Config) -> Transformer:
    """Its layers with no window have wider heads. Its experts run beside the dense MLP."""
    if c.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise FormatError("bidirectional attention is not modelled.")
    attention = _windowed(c, _grouped(c))
    same = c.flag("attention_k_eq_v")
    attention[-1] = replace(attention[-1], window=0)
    wide = {"head_dim": c.size("global_head_dim")}
    wide |= {"num_key_value_heads": same * c.optional("num_global_key_value_heads")}
    changes = {str(i).lstrip("0"): each for i, each in c.section("per_layer_config").items()}
    for i, block in enumerate(attention):
        usual = {} if block.window or c.get("per_layer_config") is not None else wide
        own = Config(changes, {}).section(str(i or "")) or usual
        if other := set(own) - set(wide):
            raise FormatError(f'layers with their own "{min(other)}" are not modelled.')
        width, kv_heads = map(Config(own, {}).optional, wide)
        attention[i] = replace(
            block,
            head_dim=width,
            kv_heads=kv_heads,
            norms=2 * width or block.norms,
            values_are_keys=same and not block.window,
        )
    if not c.flag("enable_moe_block"):
        c.get("num_experts")  # it is of no account then
        return _assembled(c, attention, [_dense(c)] * len(attention), norms=4)
    experts = Experts(
        count=c.size("num_experts"),
        top_k=c.size("top_k_experts"),
        width=c.optional("expert_intermediate_size") or c.size("moe_intermediate_size"),
        shared_width=c.size("intermediate_size"),
        router_vectors=c.size("hidden_size") + c.size("num_experts"),
    )
    return _assembled(c, attention, [experts] * len(attention), norms=7)


def _ungated(c: Config) -> Transformer:
    """GPT-NeoX and Nemotron, whose norms have biases."""
    mlps = [MLP(bias=c.flag("mlp_bias"))] * len(c.layers())
    return _assembled(c, _windowed(c, _grouped(c)), mlps, gated=False, bias=True)


_READERS: dict[str, Reader] = {
    "mixtral": _mixtral,
    "qwen_moe": _qwen_moe,
    "qwen_next": _qwen_next,
    "deepseek": _deepseek,
    "glm_moe": _glm_moe,
    "llama4": _llama4,
    "gemma4": _gemma4,
    "ungated": _ungated,
    "gpt2": gpt2,
    "mpt": mpt,
}
