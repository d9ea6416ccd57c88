from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import meshsim as ms
from meshsim.training import Parallelism, Transformer, step
from meshsim.training.pipeline import Durations, Pipeline
from meshsim.training.schedules import SCHEDULES, spelled

F, B, W = 1.0, 2.5, 1.0  # a layer's forward pass, its whole backward one, and the weights' part
ONLY_LAYERS = (0.0,) * 4, (F, B, B - W, W), (0.0,) * 4


def bubble(schedule, stages, chunks, microbatches):
    """In the times of a stage's own passes."""
    pipeline = Pipeline([0] * 24, stages, chunks, microbatches, schedule)
    return max(pipeline.finishes(Durations(ONLY_LAYERS))) / (24 / stages) - microbatches * (F + B)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize(
    ("stages", "chunks", "microbatches"),
    [(1, 1, 5), (4, 1, 1), (4, 1, 9), (4, 2, 4), (4, 3, 12), (4, 2, 10), (2, 6, 2), (12, 2, 24)],
)
def test_the_bubble_equals_the_closed_form_of_narayanan_et_al(
    schedule, stages, chunks, microbatches
):
    expected = (stages - 1) * (F + B) / chunks
    assert bubble(schedule, stages, chunks, microbatches) == pytest.approx(expected)


@pytest.mark.parametrize("stages", [2, 4, 8])
def test_split_schedules_have_the_bubbles_of_deepseek_v3s_table_2(stages):
    assert bubble("zero_bubble", stages, 1, 32) == pytest.approx((stages - 1) * (F + B - 2 * W))
    # Its F&B, a forward and a backward pass together, is F + B where only compute counts.
    assert bubble("dualpipe", stages, 1, 32) <= (stages / 2 - 1) * (F + B + B - 3 * W) + 1e-9
    assert bubble("dualpipe", stages, 1, 32) == pytest.approx(
        bubble("dualpipe", stages // 2, 2, 16) * 2 if stages > 2 else 0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("stages", "microbatches"), [(2, 4), (4, 10), (3, 12)])
def test_the_orders_are_those_of_torch(stages, microbatches):
    theirs = pytest.importorskip("torch.distributed.pipelining.schedules")
    for name, kind in (
        ("1f1b", theirs.ScheduleInterleaved1F1B),
        ("dualpipe", theirs.ScheduleDualPipeV),
    ):
        schedule, rounds = object.__new__(kind), microbatches // stages
        vars(schedule).update(pp_group_size=stages, n_local_stages=2, _n_microbatches=microbatches)
        vars(schedule).update(microbatches_per_round=microbatches // rounds, _num_stages=2 * stages)
        for stage in range(stages):
            actions = filter(None, schedule._calculate_single_rank_operations(stage))
            flat = [each for action in actions for each in action.sub_actions or [action]]
            words = [a.computation_type.value + "'" * (a.stage_index >= stages) for a in flat]
            assert spelled(SCHEDULES[name](stage, stages, 2, microbatches)) == " ".join(words)


def test_one_microbatch_waits_for_every_send():
    pipeline = Pipeline([0] * 4, 4, 1, 1, "1f1b")
    assert pipeline.finishes(Durations(ONLY_LAYERS, lag=0.5))[0] == 4 * (F + B) + 6 * 0.5


@settings(max_examples=80)
@given(
    st.sampled_from(list(SCHEDULES)), *(st.integers(1, n) for n in (6, 3, 40)), st.integers(-2, 9)
)
def test_every_schedule_does_each_pass_once_and_after_what_it_needs(
    schedule, stages, chunks, count, spare
):
    layers = stages * chunks + spare
    assume(layers > 0 and stages > 1 and (chunks == 1 or count % max(1, count // stages) == 0))
    if schedule == "dualpipe":
        assume(
            count >= 2 * stages and (chunks == 2 or (chunks, stages % 2, count % 2) == (1, 0, 0))
        )
    pipeline = Pipeline([0] * layers, stages, chunks, count, schedule)
    length, done = stages * chunks, Counter()
    for number, microbatch in zip(*pipeline.in_order(), strict=True):
        chunk, kind = divmod(number, 4)
        for what in ("F", "IW", "I", "W")[kind]:
            before = {"F": ("F", chunk - 1), "I": ("I", chunk + 1), "W": ("I", chunk)}[what]
            if before[1] // length == chunk // length:
                assert done[before] > done[what, chunk]
            assert what == "F" or done["F", chunk] > done[what, chunk]
            assert microbatch == done[what, chunk] or (kind, what) == (1, "W")
            done[what, chunk] += 1
    assert sum(done.values()) == 3 * count * length
    assert len(set(done.values())) == 1
    work = pipeline.in_series @ np.array(ONLY_LAYERS)[:, :2].sum(axis=1)
    assert max(pipeline.finishes(Durations(ONLY_LAYERS))) >= work.max() - 1e-9


def test_schedules_hold_what_their_papers_say():
    model, cluster = Transformer(8, 1024, 8, vocab=8, gated=True), ms.hardware("dgx-h100")
    plain, gpipe, split, dual = (
        step(model, Parallelism(pp=4, schedule=name), cluster, 24, 8192)
        for name in ("1f1b", "gpipe", "zero_bubble", "dualpipe")
    )
    held = [each.memory.activations * 4 / plain.memory.activations for each in (gpipe, split, dual)]
    assert held == [24, 4, 5]
    assert dual.memory.weights == pytest.approx(2 * plain.memory.weights, rel=1e-3)
    assert dual.breakdown["bubble"] < split.breakdown["bubble"] < plain.breakdown["bubble"]
