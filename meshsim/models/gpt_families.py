"""GPT-2 and MPT, whose configs have keys of their own and whose layers are all alike."""

from meshsim.errors import FormatError
from meshsim.models.attention_blocks import GroupedAttention
from meshsim.models.blocks import Layer
from meshsim.models.configs import Config
from meshsim.models.transformer import Transformer


def gpt2(c: Config) -> Transformer:
    def size(key: str, other_name: str) -> int:
        return c.optional(other_name) or c.size(key)

    return Transformer(
        size("n_layer", "num_hidden_layers"),
        size("n_embd", "hidden_size"),
        size("n_head", "num_attention_heads"),
        ffn=c.optional("n_inner") or None,
        vocab=c.size("vocab_size"),
        positions=size("n_positions", "max_position_embeddings"),
        dropout=any(map(c.number, ("resid_pdrop", "attn_pdrop"))),
        tied=c.flag("tie_word_embeddings"),
    )


def mpt(c: Config) -> Transformer:
    """As llm-foundry builds it. The transformers library has no biases or learned positions."""
    attention, mlp = (Config(c.section(key), {}) for key in ("attn_config", "ffn_config"))
    hidden = c.size("d_model")
    heads = c.size("n_heads")
    ffn_type = mlp.get("ffn_type", "mptmlp")
    if ffn_type not in ("mptmlp", "mptglu", "te_ln_mlp"):
        raise FormatError(f'the "ffn_type" {ffn_type!r} is not modelled.')
    if features := attention.unread() or (c.get("block_overrides") and '"block_overrides"'):
        raise FormatError(f"it has {features}, which is not modelled for an mpt model.")
    by_type = {
        "multiquery_attention": 1,
        "grouped_query_attention": attention.size("kv_n_heads", 1),
    }
    # With no "attn_config", only a config that asks for learned positions has them.
    has_alibi = attention.flag("alibi", not c.flag("learned_pos_emb"))
    learns = c.flag("learned_pos_emb", True) and not (has_alibi or attention.flag("rope"))
    window = max(0, attention.size("sliding_window_size", -1, low=-1))
    return Transformer(
        len(c.layers("n_layers")),
        hidden,
        heads,
        by_type.get(str(attention.get("attn_type")), heads),
        mlp.optional("ffn_hidden_size") or int(hidden * c.number("expansion_ratio")),
        vocab=c.size("vocab_size"),
        gated=ffn_type == "mptglu",
        positions=learns * c.size("max_seq_len"),
        bias=not c.flag("no_bias"),
        dropout=bool(c.number("resid_pdrop") or attention.number("attn_pdrop")),
        tied=c.flag("tie_word_embeddings"),
        pattern=[
            Layer(GroupedAttention(window=window, norms=attention.flag("qk_ln") * 2 * hidden))
        ],
    )
