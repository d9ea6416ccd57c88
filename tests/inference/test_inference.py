import dataclasses
import json
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import meshsim as ms
from meshsim.cli import main
from meshsim.inference import Parallelism, Software, search, serve
from meshsim.inference.passes import experts_touched
from meshsim.models import (
    Experts,
    GroupedAttention,
    LatentAttention,
    Layer,
    LinearAttention,
    Transformer,
)
from meshsim.topology import DeviceType

DENSE = Transformer(4, 4096, 32, 4, 14336, vocab=1024, gated=True)
EXPERTS = Transformer(2, 2048, 16, 4, 2048, vocab=1024, gated=True, experts=64, top_k=2)
H100 = ms.hardware("dgx-h100", 2)
IDEAL = ms.topology.cluster(
    2, 4, device_type=DeviceType("toy", "80GB", "1TB/s", {"bfloat16": 1e15})
)
BARE = Software(
    **dict.fromkeys(("step_time", "request_time", "kernel_gap", "routing_gap", "host_time"), 0)
)


@pytest.mark.parametrize(
    ("block", "tp", "nbytes"),
    [  # of one layer on one device, for 1,000 tokens
        (GroupedAttention(), 1, 1000 * 2 * 4 * 128 * 2),
        (GroupedAttention(), 4, 1000 * 2 * 128 * 2),
        (GroupedAttention(), 8, 1000 * 2 * 128 * 2),
        (GroupedAttention(window=100), 1, 100 * 2 * 4 * 128 * 2),
        (LatentAttention(kv_rank=512, key_dim=128, rope_dim=64, value_dim=128), 8, 1000 * 576 * 2),
        (
            LinearAttention(key_heads=16, key_dim=64, value_dim=64),
            2,
            16 * 64 * 64 * 4 + 3 * 2048 * 2,
        ),
    ],
)
def test_the_cache_of_each_kind_of_attention(block, tp, nbytes):
    model = dataclasses.replace(DENSE, pattern=[Layer(block)])
    found = serve(model, Parallelism(dp=2, tp=tp), H100, 900, 100, concurrency=5)
    assert found.memory.kv_cache == 3 * 4 * nbytes
    assert found.memory.total == found.decode.peak_memory == sum(found.memory.values())


def test_weights_and_cache_have_their_own_dtypes():
    def memory(model, *dtypes):
        return serve(model, Parallelism(), H100, 100, 100, 1, *dtypes).memory

    wide, narrow, mixed = memory(DENSE), memory(DENSE, "float8"), memory(DENSE, "float8", "float16")
    matrices = 4 * 4096 * (2 * 4096 + 2 * 512 + 3 * 14336)
    assert wide.weights == 2 * DENSE.parameters == narrow.weights + matrices
    assert wide.kv_cache == mixed.kv_cache == 2 * narrow.kv_cache
    routed = 2 * 64 * 3 * 2048 * 2048
    assert memory(EXPERTS, "int4").weights == 2 * (EXPERTS.parameters - routed) + routed * 17 // 32


def test_the_most_requests_that_fit_do_and_one_more_is_priced_and_marked():
    def at(concurrency):
        return serve("llama3-70b", Parallelism(dp=2, tp=2, pp=2), H100, 8000, 192, concurrency)

    most = at(1).max_concurrency
    assert (at(most).fits, at(most + 1).fits) == (True, False)
    assert at(most + 1).tpot > at(most).tpot
    assert "does not fit" in repr(at(most + 1))
    assert serve("llama3-405b", Parallelism(), H100, 8, 8, 1).max_concurrency == 0


def test_on_an_ideal_device_a_step_is_the_roofline():
    found = serve(DENSE, Parallelism(), IDEAL, 20_000, 2, 1, software=BARE)
    spent = found.breakdown
    assert spent["weights"] == pytest.approx(2 * DENSE.parameters / 1e12, rel=0.01)
    assert spent["cache"] == pytest.approx(found.memory.kv_cache / 1e12, rel=0.01)
    assert found.tpot == found.decode.time == pytest.approx(sum(spent.values()))
    assert found.ttft == found.prefill.time
    forward = DENSE.flops_per_token(20_000, causal=True) / 3 - 2 * 4096 * 1024
    assert found.prefill.flops == pytest.approx(20_000 * forward, rel=1e-3)


@pytest.mark.parametrize(
    ("plan", "input_len", "concurrency", "bound"),
    [
        (Parallelism(), 10, 1, "weights"),
        (Parallelism(), 30_000, 64, "cache"),
        (Parallelism(), 10, 2048, "arithmetic"),
        (Parallelism(tp=16), 10, 64, "communication"),
    ],
)
def test_what_limits_a_step(plan, input_len, concurrency, bound):
    assert serve(DENSE, plan, H100, input_len, 10, concurrency).bound == bound


@pytest.mark.parametrize("tokens", [1, 16, 128])
def test_only_the_experts_that_a_batch_touches_are_read(tokens):
    picks = np.random.default_rng(0).random((200, tokens, 64)).argpartition(2)[..., :2]
    touched = np.mean([len(np.unique(batch)) for batch in picks])
    assert 64 * experts_touched(Experts(count=64, top_k=2), tokens) == pytest.approx(
        touched, rel=0.02
    )
    if tokens < 100:
        read = serve(EXPERTS, Parallelism(), IDEAL, 1, 1, tokens, software=BARE).breakdown[
            "weights"
        ]
        unread = 2 * (64 - touched) * 3 * 2048 * 2048
        assert read * 1e12 == pytest.approx(2 * (EXPERTS.parameters - unread), rel=0.06)


def test_tokens_travel_to_experts_only_where_ep_is_wider_than_tp():
    plans = Parallelism(tp=4), Parallelism(tp=4, ep=2), Parallelism(dp=4, ep=4)
    whole, within, across = (serve(EXPERTS, plan, H100, 100, 100, 32) for plan in plans)
    assert whole.memory.weights == within.memory.weights
    assert "all_to_all" not in {event.collective for event in within.decode.events}
    sizes = [(event.collective, event.nbytes) for event in across.decode.events]
    assert sizes == [("all_to_all", 8 * 2 * 2048 * 2)] * 4


def test_the_engines_own_all_reduce_is_for_small_messages_inside_a_node():
    def algorithms(trace):
        return {event.algorithm for event in trace.events if event.collective == "all_reduce"}

    own, nccl = (
        serve(DENSE, Parallelism(tp=8), H100, 8192, 10, 1, software=Software(small_all_reduce=each))
        for each in ("direct", None)
    )
    assert algorithms(own.decode) == {"direct"}
    assert own.tpot < nccl.tpot
    assert own.ttft == pytest.approx(nccl.ttft)
    assert algorithms(serve(DENSE, Parallelism(tp=16), H100, 8, 8, 1).decode) == {"ring"}


def test_tpot_has_the_other_requests_prefills_and_littles_law_holds():
    software = dataclasses.replace(BARE, prefill_share=1)
    one, two = (
        serve(DENSE, Parallelism(dp=n), H100, 8192, 101, 21 * n, software=software) for n in (1, 2)
    )
    assert one.tpot == pytest.approx(one.decode.time + 20 * one.prefill.time / 100)
    assert one.tokens_per_second * (one.ttft + 100 * one.tpot) == pytest.approx(21 * 101)
    assert (two.tpot, two.tokens_per_second) == pytest.approx((one.tpot, 2 * one.tokens_per_second))


def test_a_pipeline_adds_throughput_but_does_not_shorten_a_token():
    one, alone, full = (
        serve(DENSE, Parallelism(pp=pp), IDEAL, 1, 1000, n, software=BARE)
        for pp, n in ((1, 1), (4, 1), (4, 4))
    )
    assert one.tpot < alone.tpot < 1.02 * one.tpot
    assert full.tokens_per_second == pytest.approx(4 * one.tokens_per_second, rel=0.03)
    assert alone.memory.kv_cache == one.memory.kv_cache // 4


@pytest.mark.parametrize(("tp", "prefill_tp", "turns"), [(2, 2, 1), (2, 4, 1), (4, 1, 4)])
def test_separate_prefill_sends_the_cache_over_the_network(tp, prefill_tp, turns):
    job, ranks = (
        (DENSE, Parallelism(tp=tp), H100, 8192, 4000, 4),
        [*range(tp), *range(8, 8 + prefill_tp)],
    )
    other = Parallelism(tp=prefill_tp)
    far, near = (serve(*job, prefill_plan=other, ranks=each) for each in (ranks, None))
    nbytes = 8192 * 4 * 2 * 4 * 128 * 2
    sends = [event for event in far.prefill.events if event.collective == "permute"]
    assert sum(event.bytes_moved for event in sends) == nbytes
    assert 1 < far.transfer / (turns * nbytes / tp / 50e9) < 1.5
    assert far.ttft - far.transfer == pytest.approx(near.ttft - near.transfer)
    assert near.transfer < far.transfer / 3
    assert far.tpot == far.decode.time < serve(*job).tpot
    assert far.devices == tp + prefill_tp


def test_requests_queue_for_a_prefill_that_cannot_keep_up():
    found = serve(
        DENSE,
        Parallelism(tp=2),
        H100,
        8192,
        2,
        64,
        "float16",
        None,
        BARE,
        prefill_plan=Parallelism(),
    )
    assert found.tokens_per_second == pytest.approx(2 / (found.prefill.time - found.transfer))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"plan": Parallelism(tp=3)}, r"32 / 3.*works is Parallelism\(tp=2\)"),
        ({"plan": Parallelism(cp=2)}, "no context parallelism"),
        ({"plan": Parallelism(pp=8)}, "too few layers for pp: 4 / 8"),
        ({"plan": Parallelism(dp=32)}, "has 16"),
        ({"plan": "tp=8"}, "a plan is a Parallelism"),
        ({"plan": Parallelism(dp=16), "prefill_plan": Parallelism()}, r"16 \+ 1 = 17 devices"),
        ({"concurrency": 0}, "concurrency must be a whole number"),
        ({"input_len": 1.5}, "input_len, in tokens, must be"),
        ({"kv_dtype": "bool"}, "kv_dtype is a float"),
        ({"software": "megatron-core"}, "unknown serving engine"),
        ({"topology": ms.topology.switch(2)}, "16-bit FLOP/s"),
    ],
)
def test_bad_input_names_the_cause(given, message):
    job = {
        "plan": Parallelism(),
        "topology": H100,
        "input_len": 8,
        "output_len": 8,
        "concurrency": 1,
    }
    with pytest.raises(ms.MeshsimError, match=message):
        serve(DENSE, **job | given)


# Searching

JOB = EXPERTS, H100, 2000, 500
NARROWED = {"tp": [1, 2], "pp": [1, 2], "ep": [1, 16], "progress": False}


@pytest.fixture(scope="module")
def found():
    return search(*JOB, ttft="1s", tpot=0.002, **NARROWED)


def test_a_search_gives_what_serve_does_best_first(found):
    rates = [point.tokens_per_second / point.plan.devices for point in found]
    assert rates == sorted(rates, reverse=True)
    assert all(point.fits and point.ttft <= 1 and point.tpot <= 0.002 for point in found)
    best = {point.plan: point for point in found[::-1]}
    assert len(best) == 6  # ep=16 needs all the devices, and so rules out pp=2
    for plan, point in best.items():
        again = serve(EXPERTS, plan, *JOB[1:], point.concurrency)
        assert again._asdict() == pytest.approx(point._asdict(), rel=1e-3 if plan.pp > 1 else 1e-9)
        more = serve(EXPERTS, plan, *JOB[1:], int(1.04 * point.concurrency) + plan.dp)
        assert more.tpot > 0.002 or more.tokens_per_second < point.tokens_per_second


def test_the_front_is_what_nothing_dominates_and_is_drawn(found):
    points = {(p.tokens_per_second_per_user, p.tokens_per_second_per_gpu) for p in found}
    best = sorted(
        p for p in points if not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points)
    )
    ax = ms.viz.front(found)
    (line,) = (line for line in ax.lines if line.get_gid() == "front")
    assert list(map(tuple, line.get_xydata())) == best
    assert len(found.front) == len(best) > 2


@pytest.mark.parametrize(
    "kind", [ThreadPoolExecutor, pytest.param(ProcessPoolExecutor, marks=pytest.mark.slow)]
)
def test_an_executor_gives_the_same(found, kind):
    with kind(2) as executor:
        again = search(*JOB, "1s", "2ms", executor, **NARROWED)
    assert again.to_records() == found.to_records()
    assert pickle.loads(pickle.dumps(again[0])).decode.time == found[0].decode.time


def test_if_nothing_meets_the_limits_the_closest_is_named(found):
    missed = search(*JOB, tpot="1us", **NARROWED)
    assert (len(missed), missed.closest.tpot) == (0, found.front[-1].tpot)
    assert "against 1 us" in str(missed)
    with pytest.raises(IndexError, match="No plan meets the limits"):
        missed[0]
    full = search("llama3-405b", ms.hardware("dgx-h100"), 8, 8, pp=1)
    assert (len(full), full.closest.plan) == (0, Parallelism(tp=8))
    assert "No plan fits" in str(full)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--tpot 10ms", 0, "Point 1: llama3-8b"),
        ("--tpot 1us", 1, "The closest is Parallelism("),
        ("--tpot soon", 2, "tpot: "),
        ("--ep 2", 2, "ep does not divide experts"),
        ("--software vlm", 2, "Did you mean 'vllm'"),
        ("--concurrency 64 --json", 0, '"bound": "weights"'),
    ],
)
def test_the_command(arguments, code, message, capsys):
    job = "serve llama3-8b --hardware dgx-h100 --input-len 512 --output-len 128 --tp 2 --pp 1"
    with pytest.raises(SystemExit) as stop:
        main(f"{job} {arguments}".split())
    printed = "".join(capsys.readouterr())
    assert (stop.value.code, message in printed) == (code, True)
    if "--json" in arguments:
        direct = serve("llama3-8b", Parallelism(dp=4, tp=2), ms.hardware("dgx-h100"), 512, 128, 64)
        assert json.loads(printed)["points"][0]["tpot"] == pytest.approx(direct.tpot)
