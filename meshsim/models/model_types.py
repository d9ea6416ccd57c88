"""For each `model_type`: its family's reader, and what a key means that its config leaves out.

A few keys are not the library's, but say what its code always does for that type: "family",
"norms_in_a_layer", "attention_output_bias", "attention_sinks" and "expert_bias".
"""

from typing import Any

_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "intermediate_size", "vocab_size"),
)


def _sized(*sizes: int | None, **rest: Any) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=True)) | rest


def _routed(
    family: str, experts: int, top_k: int | None, width: int | None = None
) -> dict[str, Any]:
    sizes = {"num_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": width}
    return {"family": family, **sizes}


def _latent(*sizes: int) -> dict[str, Any]:
    keys = "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    return dict(zip(keys, sizes, strict=True))


_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN2 = _QWEN | {"qkv_bias": True}
_QWEN3 = _QWEN | {"use_qk_norm": True}
_QWEN3_MOE = _QWEN3 | {"max_window_layers": 0}
_QWEN_NEXT = {
    "family": "qwen_next",
    "use_qk_norm": True,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_QWEN_NEXT_MOE = _QWEN_NEXT | {"shared_expert_intermediate_size": 512}
_DEEPSEEK = {"n_shared_experts": 1, "first_k_dense_replace": 1}
_GLM = {"attention_bias": True, "attention_output_bias": False}
_GEMMA = {"tie_word_embeddings": True, "sliding_window": 4096, "norms_in_a_layer": 4}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 6, "use_qk_norm": True}

DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {"family": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024}
    | {"vocab_size": 50257, "resid_pdrop": 0.1, "attn_pdrop": 0.1, "tie_word_embeddings": True},
    "mpt": {"family": "mpt", "n_layers": 24, "d_model": 2048, "n_heads": 16, "expansion_ratio": 4}
    | {"vocab_size": 50368, "max_seq_len": 2048, "no_bias": True, "tie_word_embeddings": True},
    "gpt_neox": _sized(44, 6144, 64, None, None, 24576, 50432, family="ungated")
    | {"attention_bias": True, "mlp_bias": True},
    "nemotron": _sized(32, 6144, 48, None, None, 24576, 256000, family="ungated"),
    "llama": _sized(32, 4096, 32, None, None, 11008, 32000),
    "llama4_text": _sized(48, 5120, 40, 8, 128, 8192, 202048, **_routed("llama4", 16, 1))
    | {"intermediate_size_mlp": 16384, "attention_chunk_size": 8192},
    "mistral": _sized(32, 4096, 32, 8, None, 14336, 32000, sliding_window=4096),
    "ministral": _sized(32, 4096, 32, 8, None, 14336, 32000, sliding_window=4096),
    "ministral3": _sized(34, 4096, 32, 8, 128, 14336, 131072),
    "mixtral": _sized(32, 4096, 32, 8, None, 14336, 32000, **_routed("mixtral", 8, 2)),
    "phi3": _sized(32, 3072, 32, None, None, 8192, 32064),
    "qwen2": _sized(32, 4096, 32, 32, None, 22016, 151936, **_QWEN2),
    "qwen2_vl_text": _sized(80, 8192, 64, 8, None, 29568, 152064, **_QWEN2),
    "qwen2_5_vl_text": _sized(80, 8192, 64, 8, None, 29568, 152064, **_QWEN2),
    "qwen2_moe": _sized(24, 2048, 16, 16, None, 5632, 151936, **_QWEN2, sliding_window_pattern=2)
    | _routed("qwen_moe", 60, 4, 1408)
    | {"shared_expert_intermediate_size": 5632},
    "qwen3": _sized(32, 4096, 32, 32, 128, 22016, 151936, **_QWEN3),
    "qwen3_vl_text": _sized(32, 4096, 32, 32, 128, 22016, 151936, **_QWEN3),
    "qwen3_moe": _sized(24, 2048, 32, 4, None, 6144, 151936, **_QWEN3_MOE)
    | _routed("qwen_moe", 128, 8, 768),
    "qwen3_vl_moe_text": _sized(24, 2048, 16, 16, None, 5632, 151936, **_QWEN3_MOE)
    | _routed("qwen_moe", 60, 4, 1408),
    "qwen3_next": _sized(48, 2048, 16, 2, 256, 5632, 151936, **_QWEN_NEXT_MOE)
    | _routed("qwen_next", 512, 10, 512),
    "qwen3_5_text": _sized(32, 4096, 16, 4, 256, 12288, 248320, **_QWEN_NEXT),
    "qwen3_5_moe_text": _sized(40, 2048, 16, 2, 256, None, 248320, **_QWEN_NEXT_MOE)
    | _routed("qwen_next", 256, 8, 512),
    "deepseek_v2": _sized(32, 4096, 32, None, None, 11008, 102400, n_shared_experts=2)
    | _routed("deepseek", 64, None, 1407)
    | _latent(512, 1536, 128, 64, 128),
    "deepseek_v3": _sized(61, 7168, 128, None, None, 18432, 129280, **_DEEPSEEK)
    | _routed("deepseek", 256, 8, 2048)
    | _latent(512, 1536, 128, 64, 128)
    | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4},
    "glm": _sized(40, 4096, 32, 2, 128, 13696, 151552, **_GLM),
    "glm4": _sized(40, 4096, 32, 2, 128, 13696, 151552, **_GLM, norms_in_a_layer=4),
    "glm4_moe": _sized(46, 4096, 96, 8, None, 10944, 151552, **_DEEPSEEK)
    | _routed("glm_moe", 128, 8, 1408)
    | {"attention_output_bias": False},
    "glm4_moe_lite": _sized(47, 2048, 20, None, None, 10240, 154880, **_DEEPSEEK)
    | _routed("deepseek", 64, 4, 1536)
    | _latent(512, 768, 192, 64, 256),
    "minimax_m2": _sized(62, 3072, 48, 8, 128, 1536, 200064, **_routed("mixtral", 256, 8))
    | {"use_qk_norm": True, "qk_norm_type": "per_layer"},
    "gpt_oss": _sized(36, 2880, 64, 8, 64, 2880, 201088, **_routed("mixtral", 128, 4))
    | {"sliding_window": 128, "sliding_window_pattern": 2}
    | {"attention_bias": True, "attention_sinks": True, "expert_bias": True},
    "gemma": _sized(28, 3072, 16, 16, 256, 24576, 256000, tie_word_embeddings=True),
    "gemma2": _sized(26, 2304, 8, 4, 256, 9216, 256000, **_GEMMA, sliding_window_pattern=2),
    "gemma3_text": _sized(26, 2304, 8, 4, 256, 9216, 262208, **_GEMMA3),
    "gemma4_text": _sized(30, 2304, 8, 4, 256, 9216, 262144, **_GEMMA3, family="gemma4")
    | {"sliding_window": 512, "global_head_dim": 512, "hidden_size_per_layer_input": 256},
}
DEFAULTS["kimi_k2"] = DEFAULTS["deepseek_v3"]

# The type of a multimodal model's language part, where its "text_config" does not say.
LANGUAGE_PARTS = {kind.removesuffix("_text"): kind for kind in DEFAULTS} | {
    "kimi_k25": "kimi_k2",
    "mistral3": "mistral",
}
