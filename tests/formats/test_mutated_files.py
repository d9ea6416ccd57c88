"""Whatever is done to a file, its reader gives a result or a MeshsimError."""

import json
import random
import re
from pathlib import Path

import pytest
import test_formats
import test_hlo
import test_kineto
import test_topology_files
from cuda_model import Job

import meshsim as ms
from meshsim import formats
from meshsim.compute import Matmul

ODD_WORDS = (
    *("0", "-1", "1.5", "1e999", "nan", "Infinity", "9" * 30, "9" * 5000, "2024-13-45", "²", "٣"),
    *("null", "true", "[]", "{}", "[[1]]", '""', '"x"', "", "\0", "\n"),
)
MACHINE = Path(ms.__file__).parent / "topology" / "machines" / "dgx-a100.yaml"
HLO = f"""HloModule m, is_scheduled=true, num_partitions=8
{test_hlo.ADD}
{test_hlo.LOOP}
ENTRY %main {{
{test_hlo.BIG}{test_hlo.DOT}%g = {test_hlo.GATHER}
%r = bf16[4096,4096] all-reduce(%d), replica_groups=[2,4]<=[4,2]T(1,0), to_apply=%add
%n = s32[] constant(4)
%t = (s32[], bf16[64,32], s32[]) tuple(%n, %x, %n)
ROOT %w = (s32[], bf16[64,32], s32[]) while(%t), condition=%test, body=%body
}}"""
CONFIG = {
    "model_type": "mixtral",
    **{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 100},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 16},
    **{"num_local_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": False},
}


def text(content):
    return lambda path: path.write_text(content)


def save_workload(path):
    builder = ms.WorkloadBuilder(4)
    first = builder.compute(Matmul(8, 8, 8), [0, 1])
    builder.collective("all_gather", 1024, [0, 1, 2], after=[first])
    builder.send(2, 3, 64)
    builder.build().save(path)


def save_profile(path):
    path.write_text(json.dumps(Job(test_kineto.blocking, 2).document(0, layout="exact")))


READERS = {
    "run.log": (text(test_formats.log()), formats.read_nccl_tests),
    "times.csv": (text(test_formats.CSV), formats.read_measurements),
    "matrix.txt": (text(test_formats.MATRIX), lambda path: formats.read_nvidia_smi(path, 2)),
    "astra.yml": (text(test_formats.ASTRA), formats.read_astra_sim),
    "nccl.xml": (text(test_topology_files.DUMP), formats.read_nccl_topology),
    "rocm.txt": (text(test_topology_files.SQUARE), formats.read_rocm_smi),
    "topology.conf": (
        text(test_topology_files.TREE),
        lambda path: formats.read_slurm_topology(path, "dgx-h100"),
    ),
    "msccl.xml": (
        lambda path: formats.write_msccl(ms.schedule("all_reduce", "ring", 2), path),
        formats.read_msccl,
    ),
    "program.txt": (text(HLO), formats.read_hlo),
    "profile.json": (save_profile, formats.read_kineto),
    "config.json": (text(json.dumps(CONFIG)), lambda path: ms.models.model(path).parameters),
    "machine.yaml": (text(re.sub(r"(?ms)^sources:.*", "", MACHINE.read_text())), ms.hardware),
    "topology.json": (lambda path: ms.hardware("dgx-a100", 2, 2).save(path), ms.Topology.load),
    "workload.json": (save_workload, ms.Workload.load),
}


def mutated(content, rng):
    words = list(re.finditer(r"[\w.+-]+", content))
    numbers = list(re.finditer(r"\d+(\.\d+)?", content))
    start, end = rng.choice(rng.choice([words, numbers])).span()
    lines = content.splitlines(keepends=True)
    line = rng.randrange(len(lines))
    return rng.choice(
        [
            *[content[:start] + rng.choice(ODD_WORDS) + content[end:]] * 5,
            content[:start] + rng.choice(words)[0] + content[end:],
            content[:start],
            "".join(lines[:line] + lines[line + 1 :]),
            "".join(lines[: line + 1] + lines[line:]),
        ]
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", READERS)
def test_a_mutated_file_is_read_or_refused_by_name(tmp_path, name, count):
    write, read = READERS[name]
    write(path := tmp_path / name)
    read(path)
    content, rng, refused = path.read_text(), random.Random(count), 0
    for _ in range(count):
        path.write_text(mutated(content, rng))
        try:
            read(path)
        except ms.MeshsimError:
            refused += 1
    assert refused
