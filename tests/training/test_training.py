import dataclasses
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshsim as ms
from meshsim.models import Experts, Layer
from meshsim.topology import DeviceType
from meshsim.training import Parallelism, Software, Transformer, model, step
from meshsim.training.memory import screened_memory
from meshsim.training.program import StepProgram
from meshsim.training.screening import Screen, kernel_bound

GPT3 = model("gpt3-175b")
SMALL = Transformer(10, 1024, 8, vocab=4096)
EXPERTS = Transformer(10, 1024, 8, 4, 2048, vocab=4096, gated=True, experts=4, top_k=2)
MIXED = dataclasses.replace(EXPERTS, pattern=[Layer(), *[Layer(mlp=Experts(shared_width=512))] * 2])
A100 = ms.hardware("dgx-a100", 64)
H100 = ms.hardware("dgx-h100", 8)


# Memory


@pytest.mark.parametrize(
    ("recompute", "sequence_parallel", "per_sbh"),
    [  # table 2 of Korthikanti et al. (2022), where x is 5as/h
        ("none", False, lambda t, x: 10 + 24 / t + x / t),
        ("none", True, lambda t, x: 34 / t + x / t),
        ("selective", False, lambda t, x: 10 + 24 / t),
        ("selective", True, lambda t, x: 34 / t),
        ("full", False, lambda t, x: 2),
    ],
)
@pytest.mark.parametrize(("tp", "pp", "chunks"), [(1, 1, 1), (8, 1, 1), (4, 8, 1), (8, 8, 3)])
def test_activations_equal_the_closed_forms(recompute, sequence_parallel, per_sbh, tp, pp, chunks):
    s, b, h, a = 2048, 2, 12288, 96
    plan = Parallelism(1, tp, pp, 1, 1, b, chunks, 0, recompute, sequence_parallel)
    # The first stage holds a whole model's worth of layers, and more if interleaved.
    layers = 96 * (1 + (pp - 1) / (pp * chunks) if chunks > 1 else 1)
    expected = layers * s * b * h * per_sbh(tp, 5 * a * s / h)
    assert step(GPT3, plan, A100, 64, s).memory.activations == round(expected)


def test_flash_attention_keeps_no_scores():
    held = step(GPT3, Parallelism(flash_attention=True), A100, 1, 2048).memory.activations
    assert held == 96 * 2048 * (34 * 12288 + 4 * 96)


@pytest.mark.parametrize("zero", range(4))
def test_zero_equals_the_closed_forms_of_rajbhandari_et_al(zero):
    n = 64
    per_parameter = (16, 4 + 12 / n, 2 + 14 / n, 16 / n)[zero]
    memory = step(GPT3, Parallelism(dp=n, zero=zero), A100, n, 2048).memory
    states = memory.weights + memory.gradients + memory.optimizer
    assert states == pytest.approx(per_parameter * GPT3.parameters, rel=1e-9)
    assert memory.total == sum(memory.values())


def test_experts_are_spread_over_ep_and_zero_shards_what_is_left():
    mixtral, in_experts = model("mixtral-8x7b"), 32 * 8 * 3 * 4096 * 14336
    memory = step(mixtral, Parallelism(dp=16, ep=8, zero=1), H100, 16, 4096).memory
    assert memory.weights == 2 * (mixtral.parameters - in_experts + in_experts // 8)
    assert memory.optimizer == 12 * mixtral.parameters // 16


def test_a_plan_that_does_not_fit_is_still_priced():
    too_large = step(GPT3, Parallelism(dp=8), A100, 8, 2048)
    assert not too_large.fits
    assert 0.2 < too_large.mfu < 0.7
    assert "does not fit" in too_large.explain()


# The pipeline


@pytest.mark.parametrize("chunks", [1, 8])
def test_llama_405b_is_short_a_layer_at_each_end(chunks):
    plan = Parallelism(dp=4, tp=8, pp=16, interleave=chunks)
    assert step("llama3-405b", plan, A100, 64, 8192).stage_layers == (7, *[8] * 14, 7)


# Time


@pytest.mark.parametrize(
    ("shape", "batch", "microbatch", "pp", "chunks", "measured"),
    [  # table 5 of Korthikanti et al. (2022), which is among the fitted runs
        ((48, 6144, 64), 4, 4, 1, 1, (1.42, 1.10)),
        ((96, 12288, 96), 64, 1, 8, 3, (18.13, 13.75)),
        ((128, 25600, 160), 512, 1, 64, 1, (94.42, 71.49)),
    ],
)
@pytest.mark.slow
def test_published_steps(shape, batch, microbatch, pp, chunks, measured):
    plan = Parallelism(tp=8, pp=pp, microbatch=microbatch, interleave=chunks, recompute="full")
    newer = dataclasses.replace(plan, recompute="selective", sequence_parallel=True)
    steps = [step(Transformer(*shape, vocab=51200), p, A100, batch, 2048) for p in (plan, newer)]
    assert [each.time for each in steps] == pytest.approx(measured, rel=0.1)
    assert all(each.fits for each in steps)


def test_communication_is_priced_by_estimate():
    plan = Parallelism(dp=4, tp=8, overlap=False, recompute="full")
    found = step(SMALL, plan, H100, 4, 2048)

    def price(nbytes, axis):
        return ms.estimate("all_reduce", nbytes, found.mesh, axis).time

    # Six in each layer, one for the embedding, one for the head, and three in the loss.
    in_tp = (6 * 10 + 2) * price(2 * 2048 * 1024, "tp") + 3 * price(4 * 2048, "tp")
    assert found.breakdown["tp"] == pytest.approx(in_tp)
    assert found.breakdown["dp"] == pytest.approx(price(found.memory.gradients, "dp"))


def test_every_order_is_priced_on_its_own_groups():
    thin = ms.hardware("dgx-h100", 4, nics_per_node=2)
    for order in itertools.permutations(("dp", "ep", "cp", "tp")):
        plan = Parallelism(dp=8, ep=2, cp=2, tp=2, zero=1, order=order, overlap=False)
        found = step(
            dataclasses.replace(EXPERTS, layers=1), plan, thin, 8, 2048, Software(sends_once=False)
        )
        for event in found.trace.events:
            if event.axis == "expert_dp" or (event.axis == "ep" and order != tuple(plan.shape)):
                continue  # folded groups, which test_training_plans.py checks
            algorithm = "ring" if event.axis == "tp" else "auto"
            alone = ms.estimate(event.collective, event.nbytes, found.mesh, event.axis, algorithm)
            assert event.time == pytest.approx(alone.time)
            assert np.array_equal(event.groups, found.mesh.groups(event.axis))


def test_tp_belongs_inside_a_node():
    inside, across = (
        step("llama3-8b", Parallelism(dp=8, tp=8, order=order), H100, 64, 8192).breakdown["tp"]
        for order in ("dp,tp", "tp,dp")
    )
    assert across > 5 * inside


@pytest.mark.parametrize("axis", ["dp", "tp", "pp", "cp", "ep"])
def test_overlap_is_switched_by_axis(axis):
    plan = Parallelism(4, 2, 2, 2, 2, interleave=2, sequence_parallel=True, overlap=False)
    quick_host = Software(routing_time=0)
    off, on = (
        step("mixtral-8x7b", dataclasses.replace(plan, overlap=overlap), H100, 32, 8192, quick_host)
        for overlap in (False, axis)
    )
    assert on.time < off.time
    assert 0 < on.breakdown[axis] < off.breakdown[axis]
    assert on.breakdown["compute"] == pytest.approx(off.breakdown["compute"])
    # Another axis changes only by what it shares with this one: links, and the compute they slow.
    for other in {"dp", "tp", "cp", "ep", "pp"} - {axis}:
        assert on.breakdown[other] == pytest.approx(off.breakdown[other], abs=0.005 * off.time)


@pytest.mark.parametrize(
    ("name", "topology", "newer"),
    [("gpt3-13b", A100, False), ("gpt3-13b", H100, True), ("llama3-8b", A100, True)],
)
def test_the_usual_software(name, topology, newer):
    plan = Parallelism(dp=4, tp=2)
    spelled = dataclasses.replace(plan, flash_attention=newer, overlap=newer)
    assert step(name, plan, topology, 8, 2048).time == step(name, spelled, topology, 8, 2048).time


def test_software_is_named_or_given():
    def under(software, plan=Parallelism(dp=16, zero=1)):  # noqa: B008
        return step("llama3-8b", plan, H100, 64, 8192, software)

    usual, narrow = under(None), under(Software(gradient_dtype="bfloat16"))
    assert usual == under("megatron-core")
    assert "megatron-core" in usual.explain()
    assert usual.memory.gradients == 2 * narrow.memory.gradients == 4 * usual.model.parameters
    assert usual.memory.total - narrow.memory.total == narrow.memory.gradients
    assert under(Software(interference=0)).time < usual.time < under(Software(spread=0.1)).time
    assert under(Software(bucket_size="1TB")).time > usual.time
    assert under("megatron-2021", Parallelism(dp=16, flash_attention=True)).software.flash_attention


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "megatron", "Did you mean 'megatron-"),
        (lambda: Software(gradient_dtype="fp32"), "Did you mean 'float32'"),
        (lambda: Software(spread=-1), "spread must be a number from 0 to 1"),
        (lambda: Software(interference=1), "from 0 to below 1"),
        (lambda: Software(host_time="soon"), "a time must be"),
    ],
)
def test_bad_software_is_refused(make, message):
    with pytest.raises(ms.MeshsimError, match=message):
        step(SMALL, Parallelism(), H100, 1, 128, make())


def test_two_axes_on_one_nic_take_no_less_than_their_bytes_need():
    thin = ms.hardware("dgx-h100", 16, devices_per_node=1, nic_bandwidth="100Gb/s")
    found = step("llama3-8b", Parallelism(cp=16, zero=3), thin, 1, 131072)
    assert found.time > sum(found.bytes_moved.values()) / 16 / 12.5e9 > 7.48


def test_a_device_is_not_known_by_its_name(tmp_path):
    sheet = (Path(ms.topology.machines.__file__).parent / "dgx-h100.yaml").read_text()
    (tmp_path / "m.yaml").write_text(sheet.replace("name: h100", "name: h800") + "like: dgx-h100\n")
    machines = ms.hardware(tmp_path / "m.yaml"), ms.hardware("dgx-h100")
    assert len({step(SMALL, Parallelism(tp=8), each, 8, 8192).time for each in machines}) == 1


def test_a_tiny_model_waits_for_the_host():
    tiny = Transformer(8, 64, 2, vocab=100)
    assert step(tiny, Parallelism(), A100, 1, 8).time == pytest.approx(
        step(tiny, Parallelism(), A100, 1, 16).time
    )


@pytest.mark.parametrize("name", ms.topology.machine_names())
def test_every_machine_runs_and_says_what_is_validated(name):
    topology = (
        ms.hardware(name, shape=(2, 2, 1)[: 3 - name.endswith("e")])
        if "tpu" in name
        else ms.hardware(name)
    )
    found = step("gpt3-2.7b", Parallelism(dp=2, pp=2), topology, 64, 2048)
    assert 0.05 < found.mfu < 0.7
    assert ("not validated" not in found.basis) == (
        name in ("dgx-a100", "dgx-h100", "aws-p5", "dgx-b200", "gb200-nvl72")
    )


# Traces


plans = st.builds(
    lambda ep, dp, pp, chunks, hsdp, **rest: Parallelism(
        dp=dp * ep,
        replicas=dp if hsdp else 1,
        ep=ep,
        pp=pp,
        interleave=chunks if pp > 1 else 1,
        **rest,
    ),
    **dict.fromkeys(("ep", "dp", "tp", "cp", "chunks"), st.integers(1, 2)),
    pp=st.sampled_from([1, 2, 4]),
    zero=st.integers(0, 3),
    schedule=st.sampled_from(["1f1b", "gpipe", "zero_bubble", "dualpipe"]),
    recompute=st.sampled_from(["none", "selective", "full"]),
    order=st.permutations(["dp", "tp", "pp", "cp", "ep"]),
    **dict.fromkeys(("sequence_parallel", "overlap", "flash_attention", "hsdp"), st.booleans()),
)


@settings(max_examples=25)
@given(plans, st.booleans(), st.sampled_from(["megatron-core", "torchtitan"]))
def test_the_trace_the_breakdown_and_the_time_agree(plan, tied, software):
    transformer = dataclasses.replace(MIXED if plan.ep > 1 else SMALL, tied=tied)
    found = step(transformer, plan, H100, batch := 8 * plan.dp, 4096, software)
    trace = found.trace
    assert min(found.breakdown.values()) >= 0
    assert sum(found.breakdown.values()) == pytest.approx(found.time)
    assert trace.time == max(span.end for span in trace.spans)
    assert trace.bytes_moved == sum(found.bytes_moved.values())
    assert len(trace.clocks) == plan.devices
    assert trace.time == found.time == ms.predict(trace.workload, found.mesh).time
    assert trace.peak_memory == found.memory.total == screened_memory(found._job, plan).total
    screen = Screen(found._job, [plan])
    program = StepProgram(found._job, plan)
    bounds = [
        kernel_bound(found._job, plan),
        screen.rough_bound(program.model_parts.plain, program.pipeline),
        screen.rough_bound(program.parts, program.pipeline),
        screen.bounds(program)[0][0],
    ]
    assert all(a <= b * (1 + 1e-12) for a, b in itertools.pairwise([*bounds, found.time]))
    assert bounds[-1] > 0.6 * found.time
    if plan.schedule in ("1f1b", "gpipe"):
        assert (found.breakdown["bubble"] > 0) == (plan.pp > 1)
    for axis in ("tp", "cp", "ep", "pp"):
        assert (
            (found.breakdown[axis] > 0) == (found.bytes_moved[axis] > 0) == (vars(plan)[axis] > 1)
        )
    if plan.recompute == "none" and not plan.flash_attention and (plan.ep == 1 or plan.tp == 1):
        assert trace.flops == pytest.approx(transformer.flops_per_token(4096) * batch * 4096)


def test_the_screen_is_a_bound_where_only_some_stages_straddle_nodes():
    plan = Parallelism(dp=2, tp=4, pp=2, recompute="full")
    found = step(SMALL, plan, ms.hardware("dgx-a100", 3, 6), 4, 8192)
    assert Screen(found._job, [plan]).bounds(StepProgram(found._job, plan))[0][0] <= found.time


def test_a_trace_prints_and_saves(tmp_path):
    trace = step(SMALL, Parallelism(tp=2, pp=2), H100, 2, 512).trace
    assert "all_reduce" in str(trace)
    trace.save(tmp_path / "step.json")
    names = {
        entry["name"] for entry in json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    }
    assert {"layer forward 1", "head backward 0", "bubble", "optimizer"} <= names


def test_a_huge_step_is_extended_from_short_ones_and_its_trace_is_refused(monkeypatch):
    plan = Parallelism(dp=2, tp=2, pp=4, zero=1)
    played = step(SMALL, plan, H100, 2 * 1003, 4096)
    expected = played.breakdown, played.bytes_moved
    monkeypatch.setattr("meshsim.training.steps.MAX_OPERATIONS", 400_000)
    extended = step(SMALL, plan, H100, 2 * 1003, 4096)
    assert (extended.time, extended.memory) == (pytest.approx(played.time, rel=1e-3), played.memory)
    assert extended.breakdown == pytest.approx(expected[0], abs=0.005 * played.time)
    assert extended.bytes_moved == expected[1]
    assert "extended from" in extended.basis
    monkeypatch.undo()
    huge = step(GPT3, Parallelism(tp=8), A100, 2**16, 2048)
    with pytest.raises(ms.ShardingError, match="Trace a smaller batch"):
        _ = huge.trace


# Values and refusals


def test_plans_and_steps_are_values():
    plan = Parallelism(np.int64(4), 2, order=["tp", "pp", "dp"], overlap="tp, dp")
    assert plan == eval(repr(plan)) == Parallelism(4, 2, order="tp,dp", overlap=("dp", "tp"))
    assert Parallelism(dp=4, tp=2, order="dp,tp,pp") == Parallelism(dp=4, tp=2)
    found = step(SMALL, plan, H100, 8, 512)
    assert found.mesh.groups("tp")[0].tolist() == [0, 4]
    copy = pickle.loads(pickle.dumps(found))
    assert (copy, hash(copy), copy.breakdown) == (found, hash(found), found.breakdown)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"tp": 3}, "tp does not divide heads: 8 / 3 = 2 remainder 2. 2 would"),
        ({"dp": 5}, "dp does not divide batch: 24 / 5"),
        ({"dp": 4, "microbatch": 4}, "microbatch does not divide batch / dp: 6 / 4"),
        ({"cp": 4}, "cp does not divide seq: 1,026 / 4"),
        ({"tp": 4, "sequence_parallel": True}, "under sequence_parallel, does not divide seq"),
        ({"dp": 3, "ep": 3}, "ep does not divide experts: 4 / 3"),
        ({"dp": 2, "ep": 4}, "ep does not divide dp x cp x tp: 2 / 4.*ep=2, or dp=4"),
        ({"pp": 13}, r"10 / \(13 x 1\)"),
        ({"dp": 6, "replicas": 4}, "replicas does not divide dp: 6 / 4.*replicas=3"),
        ({"dp": 2, "tp": 2, "ep": 2, "expert_tp": 4}, "ep x expert_tp does not.*expert_tp=2"),
        ({"pp": 3, "schedule": "dualpipe"}, "directions does not divide pp: 3 / 2"),
        ({"dp": 4, "pp": 4, "schedule": "dualpipe"}, "two microbatches for each stage.*6 / 4"),
        ({"schedule": "zerobubble"}, "Did you mean 'zero_bubble'"),
        ({"pp": 4, "interleave": 4}, r"10 / \(4 x 4\)"),
        ({"dp": 8, "pp": 2, "cp": 4}, "seq: 1,026 / 4.*works is Parallelism.dp=8, pp=2, cp=3"),
        ({"interleave": 2}, "needs a pipeline"),
        ({"dp": 24, "tp": 4}, "24 x 4 x 1 x 1 = 96 devices, but .* has 64"),
        ({"dp": 0}, "dp must be a whole number"),
        ({"tp": 2.0}, "tp must be a whole number"),
        ({"zero": 4}, "from 0 to 3"),
        ({"recompute": "ful"}, "Did you mean 'full'"),
        ({"sequence_parallel": "no"}, "True or False"),
        ({"dp": 2, "tp": 2, "order": ["dp"]}, "leaves out 'tp'"),
        ({"order": "dp,dp"}, "twice"),
        ({"overlap": ["pd"]}, "in overlap: unknown axis 'pd'"),
    ],
)
def test_a_senseless_plan_shows_what_failed(plan, message):
    with pytest.raises(ms.ShardingError, match=message):
        step(EXPERTS, Parallelism(**plan), H100, 24, 1026)


def test_a_batch_given_in_tokens_is_refused_quickly():
    with pytest.raises(ms.ShardingError, match="batch counts sequences"):
        step(GPT3, Parallelism(pp=8), A100, 4_000_000, 2048)


def test_a_device_must_have_figures():
    with pytest.raises(ms.TopologyError, match="16-bit FLOP/s of the device type 'cpu'"):
        step(SMALL, Parallelism(), ms.topology.switch(2), 1, 128)
    chip = DeviceType("toy", "1GB", "1TB/s", {"float16": 1e14})
    found = step(SMALL, Parallelism(dp=2), ms.topology.cluster(1, 2, device_type=chip), 2, 128)
    assert (found.fits, found.capacity) == (False, 10**9)
    assert "ideal links; not validated: compute on toy" in found.basis
