"""Models by name, and from a Hugging Face config.json."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from meshsim.errors import FormatError, unknown
from meshsim.models.families import from_config
from meshsim.models.transformer import Transformer
from meshsim.support.files import read_json

ModelLike: TypeAlias = Transformer | str | os.PathLike[str] | Mapping[str, Any]

MAX_CONFIG_BYTES = 2**22

_gpt3 = partial(Transformer, vocab=50257, positions=2048)
_llama3 = partial(Transformer, kv_heads=8, vocab=128256, gated=True)
_mixtral = partial(Transformer, kv_heads=8, vocab=32000, gated=True, experts=8, top_k=2)

# Layers, hidden and heads. GPT-3's are from table 2.1 of Brown et al. (2020), except where its
# heads do not divide its width: 1.3B has 16 heads here, not 24, and 13B is 5120 wide, not 5140.
_NAMED = (
    _gpt3(12, 768, 12, name="gpt3-125m"),
    _gpt3(24, 1024, 16, name="gpt3-350m"),
    _gpt3(24, 1536, 16, name="gpt3-760m"),
    _gpt3(24, 2048, 16, name="gpt3-1.3b"),
    _gpt3(32, 2560, 32, name="gpt3-2.7b"),
    _gpt3(32, 4096, 32, name="gpt3-6.7b"),
    _gpt3(40, 5120, 40, name="gpt3-13b"),
    _gpt3(96, 12288, 96, name="gpt3-175b"),
    _llama3(32, 4096, 32, ffn=14336, name="llama3-8b"),
    _llama3(80, 8192, 64, ffn=28672, name="llama3-70b"),
    _llama3(126, 16384, 128, ffn=53248, name="llama3-405b"),
    _mixtral(32, 4096, 32, ffn=14336, name="mixtral-8x7b"),
    _mixtral(56, 6144, 48, ffn=16384, name="mixtral-8x22b"),
)


def model_names() -> list[str]:
    """List the models that are built in.

    Returns:
        The names that `model` knows.

    Example:
        >>> "llama3-70b" in model_names()
        True
    """
    return [each.name for each in _NAMED]


def model(source: ModelLike) -> Transformer:
    """Get a model by name, or from a Hugging Face config.

    Of a multimodal config it takes the language model.

    Args:
        source: One of `model_names`; the path of a config.json or of its folder; or the config as a
            dict. A Transformer is returned as it is.

    Returns:
        The architecture, without any weights.

    Raises:
        FormatError: If the name is unknown, or the config cannot be read or has a feature that is
            not modelled.

    Example:
        >>> model("llama3-70b").parameters
        70553706496
    """
    if isinstance(source, Transformer):
        return source
    if isinstance(source, Mapping):
        return from_config(source, "the config")
    if not isinstance(source, str | os.PathLike):
        raise FormatError(
            f"a model is a Transformer, a name, or a config's path or dict, not {source!r}."
        )
    if isinstance(source, str):
        for each in _NAMED:
            if each.name.replace("-", "") == source.strip().lower().replace("-", ""):
                return each
        if not source.lower().endswith(".json") and not os.path.exists(source):
            names = unknown("model", source, model_names())
            raise FormatError(f"{names} For any other, give the path of its config.json.")
    path = Path(source) / "config.json" if os.path.isdir(source) else Path(source)
    return from_config(read_json(path, MAX_CONFIG_BYTES), str(path))
