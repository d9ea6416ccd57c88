import contextlib
import csv
import dataclasses
import itertools
import json
import pickle

import pytest

import meshsim as ms
from meshsim.cli import main
from meshsim.topology import DeviceType
from meshsim.training import Parallelism, Transformer, contest, search, searching, step
from meshsim.training.shortlist import Tightness

MODEL = Transformer(2, 4096, 32, 2, 8192, vocab=32000, gated=True, experts=2)
CHIP = DeviceType("h100", "5.7GB", "3TB/s", {"bfloat16": 1e15})
CLUSTER = ms.topology.cluster(2, 2, nics_per_node=1, device_type=CHIP)


@pytest.fixture(scope="module")
def found():
    return search(MODEL, CLUSTER, batch=4, seq=2048)


def unordered(plan):
    return dataclasses.replace(plan, order=Parallelism().order)


@pytest.mark.slow
def test_search_equals_brute_force(found):
    fastest, considered = {}, 0
    for dp, tp, pp, cp, ep in itertools.product(*[(1, 2, 4)] * 5):
        if dp * tp * pp * cp != 4 or pp > MODEL.layers:
            continue
        # ZeRO with no replicas would change nothing. With tp, experts need sequence parallelism.
        rest = (
            (1, 2, 4),
            (1, 2),
            range(4 if dp * cp > 1 else 1),
            ("none", "full"),
            [tp > 1],
        )
        for choices in itertools.product(*rest):
            if choices[1] > 1 and 4 // (dp * choices[0]) % pp:
                continue  # Megatron interleaves only whole rounds of microbatches
            with contextlib.suppress(ms.ShardingError):
                plan = Parallelism(dp, tp, pp, cp, ep, *choices)
                for order in itertools.permutations(plan.shape):
                    priced = step(MODEL, dataclasses.replace(plan, order=order), CLUSTER, 4, 2048)
                    considered += 1
                    if priced.fits:
                        fastest[plan] = min(priced.time, fastest.get(plan, priced.time))
    assert {unordered(each.plan): each.time for each in found} == pytest.approx(fastest)
    assert 20 < len(found) == len(fastest)
    assert found.considered == considered
    assert [each.time for each in found] == sorted(each.time for each in found)
    assert any(each.plan != unordered(each.plan) for each in found)
    assert found[3] == step(MODEL, found[3].plan, CLUSTER, 4, 2048)


@pytest.mark.slow
def test_the_best_are_exact_however_few_the_engine_ranks(found, monkeypatch):
    monkeypatch.setattr(contest, "_BUDGET", 10 * contest._OVERHEAD)
    short = search(MODEL, CLUSTER, batch=4, seq=2048)
    records = short.to_records()
    assert (list(short[:3]), len(short)) == (list(found[:3]), len(found))
    assert 5 < sum(not record["screened"] for record in records) <= 10
    assert [r["time"] for r in records] == sorted(r["time"] for r in records)
    for record, each in zip(records, short, strict=True):
        assert each == step(MODEL, each.plan, CLUSTER, 4, 2048)
        assert record["time"] <= each.time * (1 + 1e-9)


def test_the_best_is_found_with_most_plans_unscreened(found):
    fresh = search(MODEL, CLUSTER, batch=4, seq=2048)
    assert fresh[0].time == min(each.time for each in found)
    levels = [entry.level for entry in fresh._steps.contest.shortlist.entries]
    assert levels.count(Tightness.SCHEDULE) < len(levels) / 2
    assert list(pickle.loads(pickle.dumps(fresh))[:3]) == list(found[:3])


def test_the_front_is_what_nothing_dominates(found):
    points = {(each.time, each.memory.total) for each in found}
    best = [p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)]
    assert [(each.time, each.memory.total) for each in found.front] == sorted(best)
    assert len(best) > 1


def test_keywords_narrow_the_search(found):
    narrowed = search(MODEL, CLUSTER, 4, 2048, tp=2, zero=[1, 3], recompute="full", cp=1, pp=1)
    plans = (each.plan for each in found if each.plan.recompute == "full")
    wanted = [p for p in plans if (p.tp, p.cp, p.pp) == (2, 1, 1) and p.zero in (1, 3)]
    assert [each.plan for each in narrowed] == wanted != []
    ordered = search(MODEL, CLUSTER, 4, 2048, order="tp,dp", overlap=False, tp=2)
    assert {tuple(each.plan.shape) for each in ordered} == {("tp", "dp")}
    assert {each.plan.overlap for each in ordered} == {()}


def test_a_ranking_is_a_table(found):
    rows = list(csv.DictReader(found.to_csv().splitlines()))
    assert [float(row["time"]) for row in rows] == [each.time for each in found]
    record = found[:1].to_records()[0]
    assert Parallelism(**{name: record[name] for name in found.columns[:11]}) == found[0].plan
    assert found._repr_html_().count("<tr>") == 21
    assert f"{len(found) - 20} more that fit" in str(found)


def test_when_nothing_fits_the_closest_is_named():
    large = dataclasses.replace(MODEL, vocab=400_000, name="<large>")
    found = search(large, CLUSTER, 4, 2048)
    roomy = ms.topology.cluster(2, 2, device_type=ms.hardware("dgx-h100").device_type(0))
    least = search(large, roomy, 4, 2048).front[-1].memory.total
    assert (list(found), list(found.front), found.closest.memory.total) == ([], [], least)
    assert f"The closest is {found.closest.plan}" in str(found)
    assert "&lt;large&gt;" in found._repr_html_()
    with pytest.raises(IndexError, match="No plan fits"):
        found[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dp": 4, "batch": 6}, "For instance, in .* dp does not divide batch: 6 / 4"),
        ({"tp": 3}, r"must make that number.*tp in \[3\]"),
        ({"microbath": 1}, "Did you mean 'microbatch'"),
        ({"zero": [1, 7]}, "zero must be a whole number from 0 to 3"),
        ({"seq": 0}, "seq, in tokens, must be"),
    ],
)
def test_a_search_with_no_valid_plan_says_why(given, message):
    with pytest.raises(ms.ShardingError, match=message):
        search(MODEL, CLUSTER, **{"batch": 4, "seq": 2048} | given)


def test_ctrl_c_keeps_the_plans_found(found, monkeypatch):
    explore, calls = searching._explore, itertools.count()

    def interrupted(space, splits):
        if next(calls) == 12:
            raise KeyboardInterrupt
        return explore(space, splits)

    monkeypatch.setattr(searching, "_explore", interrupted)
    partial = search(MODEL, CLUSTER, 4, 2048)
    assert partial.interrupted
    assert set() < set(partial) < set(found)
    assert "Interrupted" in str(partial)


def run(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["plan", *arguments.split()])
    return stop.value.code, *capsys.readouterr()


JOB = "--hardware dgx-h100 --nodes 2 --batch 16 --seq 4096 --cp 1 --microbatch 2"
JOB += " --pp 1,2 --interleave 1"


@pytest.mark.slow
def test_the_command_prints_the_best_plans_and_why(capsys, tmp_path):
    given = {"cp": 1, "microbatch": 2, "pp": [1, 2], "interleave": 1}
    found = search("llama3-8b", ms.hardware("dgx-h100", 2), 16, 4096, **given)
    code, out, _ = run(f"llama3-8b {JOB} --top 3 --csv {tmp_path / 'all.csv'}", capsys)
    assert code == 0
    assert found[0].explain() in out
    assert [", loses " in line for line in out.split("Why it wins:\n")[1].splitlines()] == [
        True
    ] * 2
    assert (tmp_path / "all.csv").read_text() == found.to_csv()
    best = json.loads(run(f"llama3-8b {JOB} --json", capsys)[1])["plans"][0]
    assert (best["predicted_time"], best["breakdown"]) == (found[0].time, found[0].breakdown)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (f"llama3-405b {JOB}", 1, "The closest is Parallelism("),
        (f"llama3-7b {JOB}", 2, "Did you mean"),
        (f"llama3-8b {JOB} --tp two", 2, "'two' is not a whole number"),
        ("llama3-8b --batch 8 --seq 8", 2, "needs --hardware"),
    ],
)
def test_the_command_fails_clearly(arguments, code, message, capsys):
    status, out, err = run(arguments, capsys)
    assert status == code
    assert message in out + err
