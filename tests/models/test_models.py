import dataclasses
import json

import pytest

import meshsim as ms
from meshsim.training import Transformer, model, model_names

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@pytest.mark.parametrize(
    ("name", "parameters", "active"),
    [  # as counted in the published checkpoints
        ("llama3-8b", 8_030_261_248, None),
        ("llama3-70b", 70_553_706_496, None),
        ("llama3-405b", 405_853_388_800, None),
        ("mixtral-8x7b", 46_702_792_704, 12_879_925_248),
    ],
)
def test_exact_parameter_counts(name, parameters, active):
    assert (model(name).parameters, model(name).active_parameters) == (
        parameters,
        active or parameters,
    )


@pytest.mark.parametrize("name", [name for name in model_names() if name.startswith("gpt3")])
def test_gpt3_has_the_size_in_its_name(name):
    size = name.removeprefix("gpt3-")
    published = float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]]
    assert model(name).parameters == pytest.approx(published, rel=0.02)


def test_mixtral_8x22b_has_141b_and_uses_39b():
    mixtral = model("Mixtral-8x22B")
    assert (round(mixtral.parameters / 1e9), round(mixtral.active_parameters / 1e9)) == (141, 39)


def test_flops_follow_the_formula_of_narayanan_et_al():
    layers, h, s, v = 96, 12288, 2048, 50257
    expected = 72 * layers * h**2 * (1 + s / (6 * h) + v / (12 * layers * h))
    assert model("gpt3-175b").flops_per_token(s) == pytest.approx(expected, rel=1e-12)


def test_a_gated_mlp_defaults_to_the_width_of_llama_2():
    assert Transformer(32, 4096, 32, vocab=32000, gated=True).parameters == 6_738_415_616


@pytest.mark.parametrize("form", ["dict", "file", "folder", "windows"])
def test_a_config_in_any_form(form, tmp_path):
    path, text = tmp_path / "config.json", json.dumps(LLAMA_8B, indent=1)
    path.write_bytes(
        text.replace("\n", "\r\n").encode("utf-8-sig" if form == "windows" else "utf-8")
    )
    source = {"dict": LLAMA_8B, "folder": tmp_path}.get(form, str(path))
    assert model(source) == model("llama3-8b")


@pytest.mark.parametrize(
    ("config", "parameters"),
    [  # each as counted by the transformers library
        (
            {"model_type": "gpt2", "n_layer": 6, "n_embd": 768, "n_head": 12, "n_inner": None}
            | {"n_positions": 1024, "vocab_size": 50257},
            81_912_576,
        ),
        (
            {"model_type": "gpt_neox", "num_hidden_layers": 6, "hidden_size": 512}
            | {"num_attention_heads": 8, "intermediate_size": 2048, "vocab_size": 50304},
            70_426_624,
        ),
        (
            LLAMA_8B
            | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
            | {"head_dim": 64, "tie_word_embeddings": True},
            1_235_814_400,
        ),
        (
            LLAMA_8B
            | {"model_type": "mixtral", "vocab_size": 32000}
            | {"num_local_experts": 8, "num_experts_per_tok": 2},
            46_702_792_704,
        ),
    ],
    ids=["distilgpt2", "pythia-70m", "llama-3.2-1b", "mixtral-8x7b"],
)
def test_configs_give_the_published_counts(config, parameters):
    assert model(config).parameters == parameters


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "llama",\n}', "line 2: not JSON"),
        ("[]", 'lacks "model_type"'),
        ("[" * 100_000, "nests too deeply"),
        (" " * 5_000_000, "the limit is"),
        (json.dumps(LLAMA_8B | {"model_type": "t5"}), "'t5' is not one of"),
        (json.dumps(LLAMA_8B | {"model_type": "deepseek_v2"}), '"num_experts_per_tok" must be'),
        (json.dumps(LLAMA_8B | {"hidden_size": "4096"}), '"hidden_size" must be a whole number'),
        (json.dumps(LLAMA_8B | {"num_key_value_heads": 5}), "32 / 5 = 6 remainder 2"),
        (json.dumps(LLAMA_8B | {"tie_word_embeddings": "false"}), "True or False"),
        (json.dumps(LLAMA_8B | {"mlp_only_layers": [0]}), "a mix of dense and expert layers"),
    ],
    ids=range(10),
)
def test_bad_configs_name_the_cause(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ms.FormatError, match=message):
        model(tmp_path)


def test_bad_names_and_shapes():
    with pytest.raises(ms.FormatError, match="Did you mean 'llama3-70b'"):
        model("lama3-70b")
    with pytest.raises(ms.FormatError, match="cannot read"):
        model("missing/config.json")
    with pytest.raises(ms.ShardingError, match="heads does not divide hidden: 100 / 7"):
        Transformer(2, 100, 7, vocab=10)
    with pytest.raises(ms.ShardingError, match="top_k must be a whole number from 1 to 8"):
        dataclasses.replace(model("mixtral-8x7b"), top_k=9)
