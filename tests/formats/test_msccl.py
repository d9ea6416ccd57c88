import gzip
import itertools
import random
import re

import pytest
from msccl_runtime import assert_outputs, assert_runs_right, check_limits, execute, rows_for

import meshsim as ms
from meshsim import FormatError, ScheduleError
from meshsim.formats import read_msccl, write_msccl

EXPORTED = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce")
CLUSTER = ms.topology.cluster(2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "algo.xml"


def assert_exports(schedule, path, runtime="rccl", **options):
    write_msccl(schedule, path, runtime=runtime, **options)
    check_limits(path, runtime)
    rows = rows_for(schedule)
    assert_outputs(schedule, execute(path, rows), rows)
    return read_msccl(path)


@pytest.mark.parametrize("collective", EXPORTED)
def test_each_algorithm_passes_the_executor_and_reads_back_as_it_was(path, collective):
    names = set(ms.algorithms(collective)) - {"in_switch", "in_switch_tree", "torus"}
    for name in sorted(names):
        schedule = ms.schedule(collective, name, CLUSTER, root=2 * (collective in EXPORTED[4:]))
        back = assert_exports(schedule, path)
        assert list(back.transfers()) == list(schedule.transfers())
        assert (repr(back), back.root) == (repr(schedule), schedule.root)


@pytest.mark.parametrize(
    ("collective", "name"),
    [
        ("all_reduce", "recursive_doubling"),
        ("all_gather", "bruck"),
        ("reduce_scatter", "ring"),
        ("all_to_all", "pairwise"),
        ("broadcast", "chain"),
        ("reduce", "binomial_tree"),
    ],
)
def test_the_other_placing_of_the_buffers_works_and_costs_the_same(path, collective, name):
    schedule = ms.schedule(collective, name, 6, chunks=4 if name == "chain" else None)
    back = assert_exports(schedule, path, inplace=collective == "all_to_all")
    assert_runs_right(back)
    times = [ms.estimate(collective, "1MB", CLUSTER, algorithm=s).time for s in (schedule, back)]
    assert times[0] == pytest.approx(times[1])


@pytest.mark.parametrize(
    "collective", [pytest.param("all_reduce", marks=pytest.mark.slow), "all_to_all"]
)
def test_a_synthesized_schedule_exports(path, collective):
    schedule = ms.synthesize(collective, ms.topology.ring(5).degrade(0, 1, 0.2), "2MiB")
    assert schedule.algorithm == "synthesized"
    assert list(assert_exports(schedule, path).transfers()) == list(schedule.transfers())


def test_a_long_pipeline_is_spread_over_channels_to_keep_to_the_limits(path):
    back = assert_exports(ms.schedule("broadcast", "chain", 3, chunks=150), path)
    assert 'nchannels="3"' in path.read_text()
    assert back.steps == 151


@pytest.mark.slow
def test_a_limit_that_is_passed_is_named_and_the_old_file_stays(path):
    with pytest.warns(UserWarning, match="RCCL cannot.* 66 thread blocks, and the limit is 64"):
        write_msccl(fan := fan_out(67), path)
    check_limits(path, "msccl")
    text = path.read_text()
    assert "has been run on a GPU" in text
    with pytest.raises(ScheduleError, match=r"rank 0 needs 66 thread blocks"):
        write_msccl(fan, path, runtime="rccl")
    with pytest.raises(ScheduleError, match=r"MSCCL cannot.* 217 thread blocks.* limit is 216"):
        write_msccl(fan_out(218), path)
    assert path.read_text() == text


def fan_out(ranks):
    return ms.schedule("broadcast", "direct", ranks)


def test_each_runtime_gets_its_own_spelling_and_a_name_stays_text(path):
    ms.register_algorithm(
        '<a & "b">', "reduce_scatter", lambda r: ms.schedule(r.collective, "ring", 2)
    )
    try:
        schedule = ms.schedule("reduce_scatter", '<a & "b">', 2)
    finally:
        del ms.schedules.registry._ALGORITHMS['<a & "b">']
    for runtime, spelling in (("msccl", "reduce_scatter"), ("rccl", "reducescatter")):
        assert assert_exports(schedule, path, runtime).algorithm == '<a & "b">'
        assert f'coll="{spelling}"' in path.read_text()


@pytest.mark.parametrize(
    ("schedule", "options", "message"),
    [
        (ms.schedule("gather", "direct", 2), {}, "MSCCL has no gather"),
        (ms.schedule("all_reduce", "in_switch", 2), {}, "sends to a switch"),
        (ms.ScheduleBuilder("all_reduce", 2, 1).build(), {}, "chunk 0 of rank 0 lacks"),
        ("ring", {}, "takes a Schedule"),
        (fan_out(2), {"runtime": "nccl"}, "unknown runtime"),
        (fan_out(2), {"protocol": "LL64"}, "unknown protocol"),
        (fan_out(2), {"sizes": ("1G", "1M")}, "least and then the most"),
    ],
)
def test_what_cannot_be_written_is_refused(path, schedule, options, message):
    with pytest.raises(ms.MeshsimError, match=message):
        write_msccl(schedule, path, **options)
    assert not path.exists()


def program(coll, chunks, gpus, inplace=1, scratch=2):
    """A GPU is a list of (send, recv, steps), and a step is "type src dst [block.step] [!]"."""
    text = f'<algo name="t" coll="{coll}" ngpus="{len(gpus)}" nchunksperloop="{chunks}" '
    text += f'inplace="{inplace}">\n'
    for rank, blocks in enumerate(gpus):
        text += f'<gpu id="{rank}" i_chunks="0" o_chunks="0" s_chunks="{scratch}">\n'
        for number, (send, recv, steps) in enumerate(blocks):
            text += f'<tb id="{number}" send="{send}" recv="{recv}" chan="0">\n'
            for s, step in enumerate(filter(None, steps.split(", "))):
                kind, src, dst, *rest = step.split()
                block, index = next((each for each in rest if each != "!"), "-1.-1").split(".")
                text += (
                    f'<step s="{s}" type="{kind}" srcbuf="{src[0]}" srcoff="{src[1:]}" '
                    f'dstbuf="{dst[0]}" dstoff="{dst[1:]}" cnt="1" depid="{block}" deps="{index}" '
                    f'hasdep="{int("!" in rest)}"/>\n'
                )
            text += "</tb>\n"
        text += "</gpu>\n"
    return text + "</algo>\n"


def fused_ring(n):
    """An all-reduce round a ring in one block a rank, as MSCCLang compiles it."""
    kinds = ["s", *["rrs"] * (n - 2), "rrcs", *["rcs"] * (n - 2), "r"]
    steps = [[f"{k} i{(r - t) % n} i{(r - t) % n}" for t, k in enumerate(kinds)] for r in range(n)]
    return program(
        "allreduce", n, [[((r + 1) % n, (r - 1) % n, ", ".join(steps[r]))] for r in range(n)]
    )


def both(coll, chunks, *blocks, **options):
    """Two ranks that do the same. In a step, {m} is a rank's number and {p} its peer's."""
    gpus = [
        [
            (1 - r if sends else -1, 1 - r if receives else -1, steps.format(m=r, p=1 - r))
            for sends, receives, steps in blocks
        ]
        for r in range(2)
    ]
    return program(coll, chunks, gpus, **options)


SWAP = both("allreduce", 1, (1, 1, "s i0 s0, r i0 s0 !"), (0, 0, "re s0 i0 0.1"))
APART = both("alltoall", 2, (1, 1, "s i{p} o0, r i0 o{p}"), (0, 0, "cpy i{m} o{m}"), inplace=0)


def test_a_fused_ring_is_the_built_in_ring(path):
    path.write_text(fused_ring(4))
    read, ring = read_msccl(path), ms.schedule("all_reduce", "ring", 4)
    assert (read.steps, read.scratch) == (6, 0)
    assert_runs_right(read)
    for machine in (ms.topology.ring(4), ms.hardware("dgx-h100", devices_per_node=4)):
        times = [ms.estimate("all_reduce", "1MB", machine, algorithm=s).time for s in (read, ring)]
        assert times[0] == pytest.approx(times[1])
        assert ms.simulate(read, "1MB", machine).time == pytest.approx(times[1])


def test_a_pipeline_stays_one_and_its_root_is_found(path):
    steps = [", ".join(f"{kind} i{c} i{c}" for c in range(4)) for kind in ("rcs", "s", "r")]
    path.write_text(
        program("broadcast", 4, [[(2, 1, steps[0])], [(0, -1, steps[1])], [(-1, 0, steps[2])]])
    )
    read = read_msccl(path)
    assert (read.root, read.steps) == (1, 5)
    assert ms.simulate(read, "4GB", ms.topology.switch(3, "1GB/s", 0)).time == pytest.approx(5)
    with pytest.raises(ScheduleError, match="lacks the contribution of rank 0"):
        read_msccl(path, root=0)


@pytest.mark.parametrize(
    "text",
    [
        SWAP,
        APART,
        both("allreduce", 1, (1, 1, "s i0 o0, rrc i0 o0"), inplace=0),
        both("reducescatter", 2, (1, 1, "s i{p} o0, rrc i{m} o0")),
        both("allgather", 2, (1, 1, "s o{m} o0, r i0 o{p}"), (0, 0, "cpy i0 o{m}")),
        # The output is written before the input in its place has been sent.
        program(
            "alltoall",
            2,
            [[(1, 1, "s i1 o0, r i0 o1, cpy i0 o0")], [(0, 0, "r i0 o0, s i0 o0, cpy i1 o1")]],
            0,
        ),
        program("reduce", 1, [[(1, -1, "s i0 i0")], [(-1, 0, "rrc i0 i0")]]),
    ],
    ids=range(7),
)
def test_programs_of_other_tools_run_on_data(path, text):
    path.write_text(text)
    assert_runs_right(read_msccl(path))


def test_a_file_may_be_zipped_or_saved_on_windows_or_custom(path):
    path.write_text(SWAP)
    wanted = list(read_msccl(path).transfers())
    zipped = path.with_suffix(".xml.gz")
    zipped.write_bytes(gzip.compress(SWAP.encode()))
    assert list(read_msccl(zipped).transfers()) == wanted
    path.write_bytes(SWAP.replace("\n", "\r\n").replace("allreduce", "custom").encode("utf-16"))
    assert list(read_msccl(path, collective="all_reduce").transfers()) == wanted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SWAP.replace('"re"', '"cpy"'), "chunk 0 of rank 0 lacks the contribution of rank 0"),
        (APART.replace('"cpy"', '"nop"'), "chunk 0 of rank 0 is never written"),
        (SWAP.replace('depid="0"', 'depid="-1"', 1), "race for chunk 0 of the .* of rank 0"),
        (SWAP.replace('hasdep="1"', 'hasdep="0"'), r"rank 0, block 1, step 0 \(chunk 0.*hasdep"),
        (SWAP.replace('deps="1"', 'deps="5"'), "does not exist"),
        (both("allreduce", 1, (1, 1, "rrc i0 i0, s i0 i0")), r"rank 1.*chunk 0.*in a circle"),
        (SWAP.replace('type="s"', 'type="nop"', 1), "rank 1.*from rank 0.*never sent"),
        (both("allreduce", 1, (1, 1, "s i0 i0, s i0 i0, rrc i0 i0")), "never receives"),
        (both("allreduce", 1, (1, 1, "s s1 i0, rrc i0 i0")), "rank 0.*chunk 1 of the scratch"),
        (both("allreduce", 2, (1, 0, "s i0 i0"), (1, 0, "s i1 i0")), "both send to rank 1"),
        (fused_ring(3).replace('cnt="1"', 'cnt="2"', 1), "rank 1.*receives 1 chunk.*sends it 2"),
        (fused_ring(3).replace('"rrs"', '"rcs"'), "chunk 0 of rank 0 lacks"),
        (SWAP.replace('inplace="1"', 'inplace="1" outofplace="1"'), "never written"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_wrong_program_is_refused_with_its_rank_and_chunk(path, text, message):
    path.write_text(text)
    with pytest.raises(ScheduleError, match=rf"algo\.xml: .*({message})"):
        read_msccl(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE algo [<!ENTITY a "b">]>' + SWAP.replace('"t"', '"&a;"'), "entities"),
        (SWAP[:200], "not well-formed XML.*line"),
        ("", "not well-formed"),
        ("<system/>", "not an MSCCL program"),
        (SWAP.replace("allreduce", "custom"), "Pass collective="),
        (SWAP.replace("allreduce", "allgather"), "1 % 2 = 1"),
        (SWAP.replace('"re"', '"ra"'), "rank 0, block 1, step 0: unknown type 'ra'"),
        (SWAP.replace('s_chunks="2"', 's_chunks="0"'), "rank 0.*chunk 0 of the scratch.* has 0"),
        (SWAP.replace('ngpus="2"', 'ngpus="3"'), "ngpus is 3"),
        (SWAP.replace('gpu id="1"', 'gpu id="0"'), 'no <gpu id="1">'),
        (SWAP.replace('send="1"', 'send="-1"'), 'send="-1"'),
        (SWAP.replace('send="1"', 'send="0"'), "its own rank"),
        (SWAP.replace('i_chunks="0"', 'i_chunks="3"'), "i_chunks is 3"),
        (SWAP.replace('cnt="1"', 'cnt="x"'), "cnt of <step> must be a whole number"),
        (SWAP.replace('perloop="1"', 'perloop="99999999999"'), "nchunksperloop"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_damaged_file_is_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(FormatError, match=message):
        read_msccl(path)


@pytest.mark.slow
def test_whatever_is_accepted_after_a_mutation_is_right_on_the_executor(path):
    write_msccl(ms.schedule("all_reduce", "recursive_doubling", 3), path)
    texts, rng, accepted = [path.read_text(), fused_ring(3), SWAP, APART], random.Random(0), 0
    for text in itertools.islice(itertools.cycle(texts), 240):
        found = rng.choice(list(re.finditer(r'(?:off|depid|deps|round|order|buf)="([^"]*)', text)))
        value = rng.choice("ios" if found[1].isalpha() else ["-1", "0", "1", "2"])
        path.write_text(text[: found.start(1)] + value + text[found.end(1) :])
        try:
            schedule = read_msccl(path)
        except FormatError:
            continue
        accepted, rows = accepted + 1, rows_for(schedule)
        assert_outputs(schedule, execute(path, rows, accepted, room=99), rows)
    assert 50 < accepted < 200
