"""A Hugging Face config's keys: checked, with their type's defaults, and none passed over."""

import difflib
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from meshsim.compute.kernels import flag
from meshsim.errors import FormatError, whole_number
from meshsim.models.matrices import MAX_WIDTH
from meshsim.models.transformer import MAX_LAYERS

# Keys that change a model's size or its cost. A config that sets one which its reader has no use
# for is refused, by the name on the left.
_FEATURES = {
    "sparse attention": "index_topk sparse_attention_config sparse_config blocksparse_block_size",
    "compressed attention": "compress_ratios compress_rates",
    "hyper-connections": "hc_mult",
    "attention residuals": "attn_res_block_size",
    "state-space (Mamba) layers": "ssm_state_size mamba_d_state mamba_num_heads state_size ssm_cfg",
    "Kimi's delta attention, a linear attention": "linear_attn_config",
    "lightning attention, a linear attention": "linear_attn_alpha_factor",
    "latent experts": "moe_latent_size routed_expert_hidden_size",
    "experts that do nothing": "zero_expert_num",
    "per-layer embeddings": "hidden_size_per_layer_input",
    "keys and values shared between layers": "num_kv_shared_layers kv_sharing_modes",
    "layers of different widths": "block_configs per_layer_config",
    "an encoder": "is_encoder_decoder",
    "cross-attention": "add_cross_attention cross_attention_layers",
    "bidirectional attention": "use_bidirectional_attention prefix_lm",
}
# These are modelled, but only in the types of model that have them.
_BLOCKS = {
    "latent attention": "kv_lora_rank q_lora_rank",
    "linear attention": "linear_num_key_heads linear_num_value_heads",
    "chunked attention": "attention_chunk_size",
    "a gate on attention": "attn_output_gate attention_output_gate mla_use_output_gate",
    "experts": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "shared experts": "n_shared_experts shared_expert_intermediate_size shared_intermediate_size",
    "a mix of dense and expert layers": "mlp_only_layers first_k_dense_replace moe_layers",
}

# What a checkpoint may hold beside its language model.
_EXTRAS = {
    "the vision tower": "vision_config",
    "the audio tower": "audio_config",
    "multi-token prediction": "num_nextn_predict_layers mtp_num_hidden_layers num_mtp_modules",
    "soft-capping": "final_logit_softcapping attn_logit_softcapping",
    "the checkpoint's quantisation (give dtype)": "quantization_config",
}
_SYNONYMS = "num_local_experts", "num_experts", "n_routed_experts"


def extras(*configs: Mapping[str, Any]) -> list[str]:
    """The names of those that any of the configs has."""
    return [
        name
        for name, keys in _EXTRAS.items()
        if any(config.get(key) for config in configs for key in keys.split())
    ]


class Config:
    """A key that is left out takes its default. One that is null does not: it means "none"."""

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._given = given
        self._defaults = defaults
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        spellings = [key, *_SYNONYMS] if key in _SYNONYMS else [key]
        self._read.update(spellings)
        if found := [self._given[each] for each in spellings if each in self._given]:
            return next((value for value in found if value is not None), None)
        if key in self._defaults:
            strangers = [each for each in map(str, self._given) if each not in self._defaults]
            strangers = [each for each in strangers if not each.startswith("_")]
            for slip in difflib.get_close_matches(key, strangers, 1, cutoff=0.93):
                raise FormatError(f'it lacks "{key}", but has "{slip}". Is that a misspelling?')
        return self._defaults.get(key, default)

    def size(self, key: str, default: int | None = None, low: int = 1) -> int:
        value = self.get(key)
        value = default if value is None else value
        if key in _SYNONYMS:
            key = next((each for each in _SYNONYMS if each in self._given), key)
        return whole_number(value, f'"{key}"', FormatError, low, MAX_WIDTH)

    def layers(self, key: str = "num_hidden_layers") -> range:
        return range(whole_number(self.get(key), f'"{key}"', FormatError, 1, MAX_LAYERS))

    def optional(self, key: str) -> int:
        """A size, or 0 if there is none."""
        return self.size(key, 0, low=0)

    def number(self, key: str) -> float:
        value = self.get(key) or 0
        if not (isinstance(value, numbers.Real) and 0 <= float(value) <= MAX_WIDTH):
            raise FormatError(f'"{key}" must be a number, and not below zero. Got {value!r}.')
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return flag(self.get(key, default) or False, f'"{key}"', FormatError)

    def section(self, key: str) -> Mapping[str, Any]:
        if not isinstance(value := self.get(key) or {}, Mapping):
            raise FormatError(f'"{key}" must hold keys of its own, and it is {value!r}.')
        return value

    def listed(self, key: str) -> list[Any] | None:
        value = self.get(key)
        if value is not None and (isinstance(value, str) or not isinstance(value, Sequence)):
            raise FormatError(f'"{key}" must be a list, not {value!r}.')
        return value if value is None else list(value)

    def by_layer(self, key: str, usual: Sequence[Any], known: Collection[Any]) -> Sequence[Any]:
        """A list with one of the `known` values for each layer. Without the key, the `usual`."""
        values = self.listed(key) or usual
        if len(values) < len(usual):
            raise FormatError(f'"{key}" lists {len(values)} layers, but there are {len(usual)}.')
        for value in values:
            if value not in list(known):
                raise FormatError(f'"{key}" has {value!r} layers, which are not modelled here.')
        return values[: len(usual)]

    def unread(self, blocks: bool = True) -> str:
        """The features that are set and that nothing has asked for, each with its key."""
        found = []
        values = {**self._defaults, **self._given}
        for name, keys in (_FEATURES | (_BLOCKS if blocks else {})).items():
            used = [key for key in keys.split() if values.get(key) and key not in self._read]
            found += [f'{name} ("{key}")' for key in used[:1]]
        return ", ".join(found)
