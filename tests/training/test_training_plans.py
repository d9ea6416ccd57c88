"""Experts, narrow dtypes, HSDP, placement, and what each piece of software refuses."""

import dataclasses
import json
import pickle
import re

import numpy as np
import pytest

import meshsim as ms
from meshsim.cli import main
from meshsim.compute import Matmul
from meshsim.models import Experts, GroupedAttention, LatentAttention, Layer, LinearAttention
from meshsim.models.mlps import nodes_reached
from meshsim.training import Parallelism, Software, Transformer, search, step

DENSE = Transformer(2, 4096, 32, 4, vocab=4096, gated=True)
EXPERTS = Transformer(2, 1024, 8, 4, 512, vocab=4096, gated=True, experts=64, top_k=8)
H100 = ms.hardware("dgx-h100", 8)


def groups(found, collective):
    events = (event for event in found.trace.events if event.collective == collective)
    return {tuple(row) for event in events for row in event.groups.tolist()}


def runs_of(size, devices):
    return {tuple(range(first, first + size)) for first in range(0, devices, size)}


@pytest.mark.parametrize(
    "sizes",
    [
        {"dp": 8, "cp": 2, "ep": 8, "pp": 2},
        {"dp": 2, "cp": 4, "ep": 8},
        {"dp": 4, "tp": 2, "ep": 8},
    ],
    ids=str,
)
def test_folded_experts_take_neighbours_as_in_megatron(sizes):
    plan = Parallelism(**sizes, sequence_parallel=True)
    found = step(EXPERTS, plan, H100, 16, 1024)
    assert groups(found, "all_to_all") == runs_of(8, plan.devices)
    assert {*map(tuple, found.mesh.groups("ep").tolist())} == runs_of(8, plan.devices)
    assert plan == eval(repr(plan)) == dataclasses.replace(plan, order=tuple(plan.shape))


@pytest.mark.parametrize(("tp", "cp", "ep", "split"), [(2, 2, 4, 2), (2, 2, 8, 1), (2, 1, 2, 4)])
def test_attention_and_experts_each_lay_a_stage_out_in_megatrons_order(tp, cp, ep, split):
    plan = Parallelism(4, tp, 2, cp, ep, sequence_parallel=True, expert_tp=split)
    dense = ms.Mesh({"pp": 2, "dp": 4, "cp": cp, "tp": tp})
    sparse = ms.Mesh({"pp": 2, "dp": 4 * cp * tp // (ep * split), "ep": ep, "tp": split})
    found = step(EXPERTS, plan, H100, 8, 512, Software(sends_once=False))

    def along(*kinds):
        return {tuple(row) for mesh, axes in kinds for row in mesh.groups(axes) if len(row) > 1}

    assert groups(found, "all_to_all") == along((sparse, "ep"))
    assert groups(found, "all_gather") == along((dense, "tp"), (dense, "cp"), (sparse, "tp"))
    assert groups(found, "all_reduce") == along(
        (dense, ("dp", "cp")), (dense, "tp"), (sparse, "dp")
    )


def test_an_order_may_give_ep_a_place_of_its_own():
    assert Parallelism(dp=4, cp=2, ep=4, order="cp,ep").shape == {"cp": 2, "ep": 4}
    assert Parallelism(dp=4, cp=2, ep=4, order="ep,cp") == Parallelism(dp=4, cp=2, ep=4)


@pytest.mark.parametrize(("nodes", "limits"), [(4, (1, 1)), (8, (8, 4)), (2, (8, 4)), (8, (4, 2))])
def test_the_nodes_that_a_token_reaches_equal_a_simulation(nodes, limits):
    rng, (count, allowed) = np.random.default_rng(0), limits
    closed = rng.random((4000, count)).argsort() >= allowed
    chosen = (rng.random((4000, 64)) + closed.repeat(64 // count, axis=1)).argsort()[:, :8]
    reached = np.mean([len(set(row)) for row in (chosen // (64 // nodes)).tolist()])
    block = Experts(count=64, top_k=8, groups=count, top_groups=allowed)
    assert nodes_reached(block, nodes) == pytest.approx(reached, rel=0.01)


def test_a_token_crosses_to_a_node_once():
    def crossing(software):
        found = step(EXPERTS, Parallelism(dp=16, ep=16), H100, 16, 1024, software)
        events = (e for e in found.trace.events if e.collective == "all_to_all")
        shares = ((e, np.mean(e.groups // 8 != e.groups[:, :1] // 8)) for e in events)
        return sum(e.nbytes * e.groups.size * share for e, share in shares)

    every_token = 2 * 4 * 16 * 1024 * 1024 * 2  # layers, exchanges, devices, tokens and bytes
    assert crossing(Software(sends_once=False)) == every_token * 8 / 2
    assert 0.99 * every_token < crossing(None) < every_token


def test_imbalance_costs_time_and_memory_up_to_what_can_happen():
    even, uneven, full, beyond = (
        step(EXPERTS, Parallelism(dp=2, ep=2), H100, 2, 2**16, imbalance=x) for x in (1, 1.5, 2, 9)
    )
    assert even.time < uneven.time < full.time == beyond.time
    held = [each.memory.activations for each in (even, uneven, full)]
    assert held[2] - held[1] == held[1] - held[0] > 0


def test_hsdp_shards_within_a_replica_and_sums_across_them():
    hybrid = step(DENSE, Parallelism(dp=32, zero=3, replicas=4), H100, 32, 512)
    assert hybrid.memory == step(DENSE, Parallelism(dp=8, zero=3), H100, 8, 512).memory
    assert groups(hybrid, "all_gather") == groups(hybrid, "reduce_scatter") == runs_of(8, 32)
    assert groups(hybrid, "all_reduce") == {tuple(range(i, 32, 8)) for i in range(8)}
    summed = sum(e.nbytes for e in hybrid.trace.events if e.collective == "all_reduce")
    assert summed == 4 * DENSE.parameters // 8


def test_experts_stay_inside_a_rack_where_there_is_room():
    plan, racks = Parallelism(dp=128, ep=64), ms.hardware("gb200-nvl72", 36)
    packed, plain = (step(EXPERTS, plan, racks, 128, 8192, ranks=r) for r in (None, range(128)))
    assert groups(packed, "all_to_all") == {tuple(range(64)), tuple(range(72, 136))}
    assert packed.breakdown["ep"] < 0.5 * plain.breakdown["ep"]
    assert packed.time == ms.predict(packed.trace.workload, racks).time


def test_ranks_place_a_job():
    near, far = (step(DENSE, Parallelism(tp=2), H100, 1, 4096, ranks=r) for r in ([9, 8], [0, 8]))
    assert near.mesh.ranks.tolist() == [9, 8]
    assert near.time == pytest.approx(step(DENSE, Parallelism(tp=2), H100, 1, 4096).time)
    assert near.time < far.time == pickle.loads(pickle.dumps(far)).trace.time
    assert search(DENSE, H100, 1, 4096, ranks=[0, 8], tp=2)[0].mesh.ranks.tolist() == [0, 8]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ranks": [0, 1, 2]}, "2 devices, but ranks lists 3"),
        ({"ranks": [1, 1]}, "rank 1 is in the mesh twice"),
        ({"ranks": [0, 64]}, "has 64"),
        ({"ranks": [0, 1.5]}, "integers"),
        ({"ranks": []}, "no devices"),
        ({"dtype": "int8"}, "bfloat16, float16, float8 or float4"),
        ({"dtype": "eight"}, "unknown numeric dtype"),
        ({"imbalance": 0.2}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused(given, message):
    with pytest.raises(ms.MeshsimError, match=message):
        step(DENSE, Parallelism(tp=2), H100, 1, 128, **given)


def test_narrow_dtypes_are_quicker_but_pay_for_quantising():
    def under(machine, dtype, software=None):
        return step(DENSE, Parallelism(), ms.hardware(machine), 8, 4096, software, dtype)

    wide, eight, four = (under("dgx-b200", dtype) for dtype in ("bfloat16", "float8", "float4"))
    assert wide.time / 4 < four.time < eight.time < wide.time < 2 * eight.time
    assert eight.trace.flops == wide.trace.flops
    assert under("dgx-b200", "float8", Software(quantising_traffic=0)).time < eight.time
    assert under("dgx-a100", "float8").time > under("dgx-a100", "bfloat16").time
    assert "no float8_e4m3fn rate, so priced at" in under("dgx-a100", "float8").basis
    plain, ready = (Matmul(64, 4096, 4096, "float8", quantised=q) for q in (False, True))
    assert ms.compute.estimate(ready, H100).time < ms.compute.estimate(plain, H100).time


@pytest.mark.parametrize(
    "block",
    [
        GroupedAttention(),
        GroupedAttention(window=4096),
        GroupedAttention(window=4096, chunked=True),
        LatentAttention(kv_rank=512, query_rank=1024, key_dim=128, rope_dim=64, value_dim=128),
        LinearAttention(key_heads=16, key_dim=128, value_dim=128),
    ],
    ids=range(5),
)
def test_at_a_million_tokens_the_trace_does_the_flops_that_mfu_counts(block):
    model = dataclasses.replace(DENSE, pattern=[Layer(block)])
    found = step(model, Parallelism(cp=4, tp=2, sequence_parallel=True), H100, 1, 2**20)
    counted = found.mfu * found.time * 8 * 989e12
    # Fused attention works its scores out again: seven products, where MFU counts six.
    assert counted <= found.trace.flops < counted * 7 / 6
    assert 0.2 < found.mfu < 0.6


def test_workspace_has_the_logits_the_buffers_and_the_overhead():
    def workspace(plan, **fields):
        return step(DENSE, plan, H100, 1, 2048, Software(**fields)).memory.workspace

    alone = workspace(Parallelism(), overhead=0, logit_bytes=4)
    assert alone == 2048 * (4 * DENSE.vocab + 2 * DENSE.hidden)
    assert workspace(Parallelism(), overhead="1GB", logit_bytes=4) == alone + 10**9
    split = workspace(Parallelism(tp=2), overhead=0, logit_bytes=4)
    assert split == alone - 2048 * 2 * DENSE.vocab + 2 * 2048 * 2 * DENSE.hidden


@pytest.mark.slow
def test_llama_3s_run_on_8192_gpus_fits():
    plan = Parallelism(64, 8, 16, interleave=8, zero=2, sequence_parallel=True)
    found = step("llama3-405b", plan, ms.hardware("dgx-h100", 1024), 2048, 8192)
    assert found.fits
    assert found.time == pytest.approx(12.5, rel=0.1)  # from table 4 of Llama 3's paper


@pytest.mark.parametrize(
    ("sizes", "batch", "nearest"),
    [
        ({"dp": 4, "tp": 3}, 24, "Parallelism(dp=6, tp=2)"),
        ({"dp": 5}, 24, "Parallelism(dp=6)"),
        ({"dp": 128}, 128, "Parallelism(dp=64)"),
        ({"pp": 2, "interleave": 2}, 7, "Parallelism(pp=2)"),
        ({"dp": 2, "ep": 2}, 2, "Parallelism(dp=2)"),
    ],
)
def test_an_impossible_plan_names_the_nearest_that_works(sizes, batch, nearest):
    with pytest.raises(ms.ShardingError, match=re.escape(f"that works is {nearest}.")):
        step(DENSE, Parallelism(**sizes), H100, batch, 128)
    assert step(DENSE, eval(nearest), H100, batch, 128).time > 0


def test_tp_past_the_key_value_heads_keeps_copies_of_them():
    weights = step(DENSE, Parallelism(tp=8), H100, 1, 128).memory.weights
    keys_and_values, norms = 2 * 2 * 4096 * 4 * 128, 5 * 4096
    assert weights / 2 == (DENSE.parameters - norms + keys_and_values) / 8 + norms


def test_a_search_leaves_out_what_the_software_refuses():
    def plans(software, **given):
        fixed = {"microbatch": 1, "recompute": "none", "cp": 1, "pp": 1, "ep": [1, 8]}
        found = search(EXPERTS, ms.hardware("dgx-h100"), 8, 512, software=software, **fixed | given)
        return [entry.plan for entry in found._steps.contest.shortlist.entries]

    assert {p.sequence_parallel for p in plans(None) if p.tp > 1} == {True}
    assert {p.sequence_parallel for p in plans(Software(follows=None), tp=2)} == {True, False}
    assert plans(None, tp=2, sequence_parallel=False)
    titan = plans("torchtitan")
    assert all(p.ep >= p.tp and p.tp <= 4 and p.expert_shape["tp"] == 1 for p in titan)
    assert {p.zero for p in titan} == {0, 2, 3}
    with pytest.raises(ms.ShardingError, match="megatron-core does not run the gpipe schedule"):
        plans("megatron-core", pp=2, ep=1, tp=1, schedule="gpipe")
    refused = step(EXPERTS, Parallelism(tp=2), H100, 1, 512)
    assert "does not run experts with tp > 1 and no sequence parallelism" in refused.basis


def test_the_command_gives_days_and_gpu_hours(capsys):
    job = "plan gpt3-125m --hardware dgx-h100 --batch 8 --seq 512 --dp 8 --zero 1 --recompute none"

    def run(more):
        with pytest.raises(SystemExit):
            main(f"{job} --dtype float8 --software nanotron {more}".split())
        return "".join(capsys.readouterr())

    plan = Parallelism(dp=8, zero=1)
    found = step("gpt3-125m", plan, ms.hardware("dgx-h100"), 8, 512, "nanotron", "float8")
    best = json.loads(run("--tokens 300B --json"))["plans"][0]
    assert best["days"] == pytest.approx(300e9 / (8 * 512) * found.time / 86400)
    assert best["gpu_hours"] == pytest.approx(best["days"] * 24 * 8)
    assert f"{best['days']:.3g} days, and {best['gpu_hours']:,.0f} GPU-hours" in run(
        "--tokens 3e11"
    )
    assert "not a number of tokens" in run("--tokens lots")
