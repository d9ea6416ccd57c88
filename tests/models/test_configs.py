import dataclasses
import json

import pytest

import meshsim as ms
from meshsim.models import Experts, GroupedAttention, Layer, Transformer, model
from meshsim.models.model_types import DEFAULTS

# What transformers' own defaults lack, or have but is not modelled.
NEEDED = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "glm4_moe": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "ministral": {"head_dim": 128},
}
CHANGED = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("qwen3_moe", {"mlp_only_layers": [1], "decoder_sparse_step": 2, "attention_bias": True}),
    ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 2, "first_k_dense_replace": 1}),
    ("llama4_text", {"interleave_moe_layer_step": 2}),
    ("glm4_moe", {"attention_bias": True, "use_qk_norm": True}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    (
        "gemma4_text",
        {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 8,
        },
    ),
]


@pytest.mark.slow
def test_each_type_has_the_parameters_and_windows_that_transformers_builds():
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    known = [(kind, {}) for kind in DEFAULTS if kind in transformers.CONFIG_MAPPING]
    for kind, changes in known + CHANGED:
        depth = {"gpt2": "n_layer", "mpt": "n_layers"}.get(kind, "num_hidden_layers")
        assert DEFAULTS[kind][depth] == transformers.AutoConfig.for_model(kind).num_hidden_layers
        given = NEEDED.get(kind, {}) | {depth: 6} | changes
        config = transformers.AutoConfig.for_model(kind, **given)
        ours = model({"model_type": kind, **given})
        assert model(json.loads(config.to_json_string(use_diff=False))).stack == ours.stack, kind
        with torch.device("meta"):
            built = transformers.AutoModel.from_config(config).num_parameters()
        assert ours.parameters - (not ours.tied) * ours.vocab * ours.hidden == built, kind
        if "vl" not in kind:
            assert ours.tied == config.tie_word_embeddings, kind
        if kinds := getattr(config, "layer_types", None):
            windowed = [bool(getattr(layer.attention, "window", 0)) for layer in ours.stack]
            assert windowed == [each.startswith(("sliding", "chunked")) for each in kinds], kind


@pytest.mark.parametrize(
    ("config", "billions", "active"),
    [  # as their makers give them
        ({"model_type": "deepseek_v3"}, 671, 37),
        ({"model_type": "minimax_m2"}, 229, 11),
        ({"model_type": "qwen3_next"}, 80, 3.9),
        (
            {
                "model_type": "llama4",
                "text_config": {"num_local_experts": 128, "interleave_moe_layer_step": 2},
            },
            400,
            17,
        ),
    ],
)
def test_published_sizes(config, billions, active):
    assert model(config).parameters / 1e9 == pytest.approx(billions, rel=0.01)
    assert model(config).active_parameters / 1e9 == pytest.approx(active, rel=0.02)


def test_a_key_that_is_left_out_takes_its_own_types_default():
    config = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8}
    assert model(config | {"model_type": "llama"}).head_dim == 64
    assert model(config | {"model_type": "qwen3"}).head_dim == 128
    assert model({"model_type": "mistral", "num_key_value_heads": None}).kv_heads == 32


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        ({"model_type": "mistral"}, [4096] * 4),
        ({"model_type": "mistral", "sliding_window": None}, [0] * 4),
        ({"model_type": "qwen2", "sliding_window": 64, "max_window_layers": 1}, [0] * 4),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3},
            [0, 0, 0, 4096],
        ),
        ({"model_type": "gpt_oss"}, [128, 0, 128, 0]),
        ({"model_type": "gemma3", "sliding_window_pattern": 3}, [4096, 4096, 0, 4096]),
    ],
)
def test_windows(config, windows):
    stack = model(config | {"num_hidden_layers": 4}).stack
    assert [layer.attention.window for layer in stack] == windows


@pytest.mark.parametrize(("seq", "window"), [(50, 0), (50, 8), (50, 64), (48, 16)])
@pytest.mark.parametrize("chunked", [False, True])
def test_mean_keys_counts_what_the_mask_leaves(seq, window, chunked):
    reach = window or seq
    seen = [query % reach if chunked else min(query, reach - 0.5) for query in range(seq)]
    block = GroupedAttention(window=window, chunked=chunked)
    assert block.mean_keys(seq) == pytest.approx(sum(seen) / seq + 0.5)  # half of the diagonal


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, 'sparse attention \\("index_topk"'),
        ({"model_type": "new", "text_config": {"model_type": "h", "ssm_state_size": 8}}, "Mamba"),
        ({"model_type": "llama", "num_local_experts": 8}, "experts .* for a llama model"),
        ({"model_type": "llama", "layer_types": ["conv"] * 32}, "'conv' layers"),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"]}, "lists 1 layers, but"),
        ({"model_type": "gemma4"}, "per-layer embeddings"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "cross-attention"),
        ({"model_type": "llama", "hiden_size": 64}, 'lacks "hidden_size", but has "hiden_size"'),
        ({"model_type": "llama", "num_hidden_layers": 10**9}, "from 1 to 4,096"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 3}, "must be a list"),
        ({"model_type": "llama4", "text_config": "x"}, "must hold keys"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "256 / 7"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(config, message):
    with pytest.raises(ms.FormatError, match=message):
        model(config)


def test_what_a_checkpoint_has_beside_the_model_is_named():
    inner = {"num_nextn_predict_layers": 1}
    kimi = model({"model_type": "kimi_k25", "text_config": inner, "vision_config": {"depth": 2}})
    assert kimi.left_out == ("the vision tower", "multi-token prediction")


def test_mpt_has_the_parameters_that_llm_foundry_publishes():
    sizes = {"model_type": "mpt", "d_model": 768, "n_heads": 12, "n_layers": 12}
    assert model(sizes | {"learned_pos_emb": True, "no_bias": False}).parameters == 125_311_488
    assert model(sizes | {"learned_pos_emb": True, "attn_config": {"alibi": True}}).positions == 0


def test_a_model_from_a_config_can_be_changed_by_its_fields():
    wider = dataclasses.replace(model({"model_type": "gpt_oss"}), ffn=64, layers=3, experts=8)
    given = {"intermediate_size": 64, "num_hidden_layers": 3, "num_local_experts": 8}
    assert wider.parameters == pytest.approx(
        model({"model_type": "gpt_oss"} | given).parameters, rel=1e-5
    )
    with pytest.raises(ms.ShardingError, match="list of Layers"):
        Transformer(2, 64, 2, vocab=8, pattern=[Experts()])
    with pytest.raises(ms.ShardingError, match="block of attention and then"):
        Layer(Experts())
    with pytest.raises(ms.ShardingError, match="GroupedAttention's window must be"):
        GroupedAttention(window=-1)
