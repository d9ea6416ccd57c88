"""Whole scripts for GPUs, with no edit, against the same under a real torchrun on gloo."""

import json
import re
import runpy
import socket
from pathlib import Path

import pytest
from fresh_processes import output_of
from oracles import oracle
from pytest import approx  # noqa: PT013

import meshsim as ms

pytestmark = pytest.mark.slow

PROGRAMS, EXAMPLES = Path(__file__).parent / "programs", Path(__file__).parents[2] / "examples"
ON_GPUS = ("--hardware", "dgx-h100", "--device", "cuda")


def losses(text):
    found = [float(each) for each in re.findall(r"step \d+ loss (\S+)", text)]
    assert len(set(found)) >= 3, text
    return found


@pytest.fixture
def torchrun(tmp_path):
    def run_on_gloo(ranks, script, *arguments, imports=()):
        launch = [f"--nproc-per-node={ranks}", "--start-method=fork", "--run-path"]
        with socket.create_server(("127.0.0.1", 0)) as unused:
            launch += ["--master-addr=127.0.0.1", f"--master-port={unused.getsockname()[1]}"]
        command = ["torch.distributed.run", *launch, script, *arguments]
        return losses(output_of(tmp_path, *command, imports=imports))

    return run_on_gloo


@pytest.mark.parametrize(
    ("script", "ranks", "arguments"),
    [("gpt_ddp.py", 2, []), ("llama_fsdp.py", 4, ["--tp", "2"])],
)
def test_the_examples(run, torchrun, tmp_path, script, ranks, arguments):
    script, where = EXAMPLES / script, ["--ranks", str(ranks), *ON_GPUS]
    expected = torchrun(ranks, script, *arguments, "--dtype=float32")
    out = run(script, *where, arguments=[*arguments, "--dtype=float32"])[1]
    assert losses(out) == approx(expected, abs=1e-5)
    arguments = [*arguments, "--compile"]  # and in bfloat16
    out = run(script, *where, "--save", "values", arguments=arguments)[1]
    assert losses(out) == approx(expected, abs=0.02)
    assert not run(script, *where, "--save", "shapes", "--shapes-only", arguments=arguments)[0]
    values, shapes = (json.loads((tmp_path / name).read_text()) for name in ("values", "shapes"))
    kernels = [row for row in values["blocks"][0] if values["actions"][row[0]]["is"] == "Compute"]
    assert "fused" in values["texts"]
    assert not {"gelu", "silu"} & {values["texts"][row[4]] for row in kernels}
    assert values == shapes


def test_hugging_faces_trainer(run, torchrun):
    oracle("transformers")
    script = PROGRAMS / "hf_trainer.py"
    imports = ["transformers.trainer", "transformers.models.llama.modeling_llama"]
    expected = torchrun(2, script, "ddp", imports=imports)
    for way, wrapper in (("ddp", "DistributedDataParallel"), ("fsdp2", "FSDPLlamaForCausalLM")):
        out = run(script, "--ranks", "2", *ON_GPUS, arguments=[way])[1]
        assert f"wrapped as {wrapper} on cuda" in out
        assert losses(out) == approx(expected, abs=1e-5)


def test_lightning(run, torchrun):
    oracle("lightning")
    expected = torchrun(
        2, script := PROGRAMS / "lightning_trainer.py", "cpu", imports=["lightning"]
    )
    out = run(script, "--ranks", "2", *ON_GPUS, arguments=["gpu"])[1]
    assert "on cuda: step 0" in out
    assert losses(out) == approx(expected, abs=1e-5)


def test_megatron_core(torch, tmp_path):
    """It cannot run on gloo, so the reference is the same model on one rank."""
    oracle("megatron")

    def run(tp, pp):  # in a process of its own, since it patches torch for good
        command = ["meshsim", "run", f"--ranks={tp * pp}", *ON_GPUS]
        return output_of(tmp_path, *command, PROGRAMS / "megatron_core_gpt.py", tp, pp)

    expected, out = losses(run(1, 1)), run(2, 2)
    assert losses(out) == approx(expected, abs=1e-5)
    assert re.search(r"^send +PIPELINE", out, re.MULTILINE)
    assert re.search(r"^all_reduce +TENSOR", out, re.MULTILINE)


def test_peak_memory_is_that_of_torchs_own_tracker(run, tmp_path):
    # A quarter of the 1B model's layers and of its vocabulary, so that neither hides the other.
    source = (EXAMPLES / "llama_fsdp.py").read_text()
    sizes = 'SIZES = {"quarter": Size(32064, 2048, 8192, 4, 32, 8, 4096),'
    (script := tmp_path / "llama.py").write_text(source.replace("SIZES = {", sizes))
    where = ["--ranks", "8", "--hardware", "dgx-h100", "--shapes-only", "--save", "w"]
    assert not run(script, *where, arguments=["--size=quarter", "--iterations=2"])[0]
    peak = ms.predict(ms.Workload.load("w"), ms.hardware("dgx-h100")).peak_memory
    tracked = runpy.run_path(str(EXAMPLES.parent / "benchmarks" / "gpu_scripts.py"))["tracked_peak"]
    tracked.__globals__["LLAMA"] = script
    assert peak == approx(tracked("quarter", 8), rel=0.03)
