"""Parameter counts beside transformers' own: python benchmarks/model_parameters.py CONFIGS/

With --without-each-key, every config is also read with one key left out at a time.
"""

import copy
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import verdict

import meshsim as ms

Config = dict[str, Any]


def built(config: Config) -> int:
    """The parameters of the language model and its head, built on the meta device."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    kind = config.pop("model_type").replace("kimi_k2", "deepseek_v3")
    if "text_config" in config:
        inner = config["text_config"] | {"model_type": config["text_config"]["model_type"]}
        tied = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
        return built(inner | tied)
    made = transformers.AutoConfig.for_model(kind, **copy.deepcopy(config))
    with torch.device("meta"):
        if type(made) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(made).num_parameters()
        head = 0 if config.get("tie_word_embeddings") else made.vocab_size * made.hidden_size
        return transformers.AutoModel.from_config(made).num_parameters() + head


def without_each_key(config: Config) -> Iterator[tuple[str, Config]]:
    inner = config.get("text_config", config)
    for key, value in inner.items():
        if key != "model_type" and isinstance(value, int | list) and "token_id" not in key:
            less = {name: each for name, each in inner.items() if name != key}
            yield key, (config | {"text_config": less} if "text_config" in config else less)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    worst, seen = 0.0, set()
    for path in sorted(Path(sys.argv[1]).glob("*.json")):
        whole = json.loads(path.read_text(encoding="utf-8"))
        cases = [("", whole)]
        if "--without-each-key" in sys.argv and whole["model_type"] not in seen:
            cases += without_each_key(whole)
        seen.add(whole["model_type"])
        for key, config in cases:
            try:
                ours = ms.models.model(config).parameters
            except ms.FormatError as error:
                print(f"{path.stem} {key}: refused: {error}")
                if not key:
                    break
                continue
            try:
                theirs = built(config)
            except Exception as error:  # it refuses some configs, each in its own way
                print(f"{path.stem} {key}: transformers cannot build it: {type(error).__name__}")
                continue
            if not key or ours != theirs:
                print(f"{path.stem} {key}: {ours:,} and {theirs:,}: {ours / theirs - 1:+.3%}")
            # transformers' MPT has no biases or learned positions, whatever its config says.
            worst = max(worst, abs(ours / theirs - 1) * (config["model_type"] != "mpt"))
    verdict("The worst difference but for MPT, in %", 100 * worst, 0.5, at_most=True)
