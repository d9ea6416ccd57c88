import gzip
import json
import math

import pytest
from cuda_model import Job

import meshsim as ms
from meshsim.formats import read_kineto
from meshsim.formats.kineto import events

MIB = 2**19  # elements of bfloat16


def ddp(gpu, slow_rank=None):
    """Each bucket's all-reduce runs beside the rest of the backward pass, on autograd's thread."""
    for step in range(2):
        with gpu.annotate(f"ProfilerStep#{step + 3}"):
            gpu.kernel(900 + 700 * (gpu.rank == slow_rank))
            gpu.thread, works = 2, []
            for _ in range(4):
                gpu.kernel(500)
                works.append(gpu.collective("allreduce", 8 * MIB, 300))
            for work in works:
                gpu.wait(work)
                gpu.kernel(20)
            gpu.thread = 1
            gpu.kernel(200)
            gpu.item()
            gpu.host(150)


def blocking(gpu, host=0):
    """Tensor parallelism. With a slow host, no wait ever holds anything up."""
    for _ in range(6):
        gpu.kernel(400)
        gpu.wait(gpu.collective("allreduce", MIB, 150))
        gpu.host(host)
    gpu.kernel(400)


def host_bound(gpu):
    blocking(gpu, host=700)


def fsdp(gpu):
    """The next layer's weights are gathered, from a stream of their own, during this layer."""

    def gather():
        gpu.wait(gpu.record(), stream=9)
        gpu.kernel(30, stream=9)
        gpu.wait(gpu.record(9), stream=10)
        gpu.wait(gpu.collective("_allgather_base", MIB, 350, source=10), stream=10)
        return gpu.record(10)

    ready = gather()
    for layer in range(6):
        gpu.wait(ready)
        gpu.kernel(30)
        ready = gather() if layer < 5 else None
        gpu.kernel(600)
    gpu.synchronize()


def two_axes(gpu):
    """Blocking all-reduces within pairs, and one across them that is needed only at the end."""
    pair, across = [gpu.rank & 2, gpu.rank | 1], [gpu.rank & 1, gpu.rank | 2]
    gpu.kernel(300)
    gradients = gpu.collective("allreduce", 16 * MIB, 700, across, stream=21)
    for _ in range(8):
        gpu.kernel(300)
        gpu.wait(gpu.collective("allreduce", MIB, 40, pair))
    gpu.kernel(50)
    gpu.wait(gradients)
    gpu.kernel(100)


def rate_limited(gpu):
    """The host waits for an event, and then has work of its own to do."""
    for _ in range(4):
        gpu.kernel(100)
        gpu.synchronize(gpu.collective("allreduce", MIB, 500))
        gpu.host(200)
    gpu.kernel(100)


def far_ahead(gpu):
    """The host fills CUDA's queue, so its launches take as long as the GPU makes them."""
    for _ in range(150):
        for _ in range(5):
            gpu.kernel(40)
        gpu.wait(gpu.collective("allreduce", MIB, 400))
    gpu.kernel(40)


@pytest.mark.parametrize("layout", ["exact", "new", "old"])
@pytest.mark.parametrize("program", [ddp, blocking, host_bound, fsdp, rate_limited])
def test_a_replay_with_another_network_is_what_the_job_would_have_done(tmp_path, program, layout):
    profile = read_kineto(Job(program, 2).save(tmp_path, layout=layout))
    assert profile.measured.time == pytest.approx(Job(program, 2).span)
    for network in (1, 4, 0.25):
        truth = Job(program, 2, network).span
        assert profile.replay(network, stalls=False).time == pytest.approx(truth, rel=0.01)


@pytest.mark.parametrize("ranks", [[0], [0, 1], [1, 3], [0, 1, 2, 3]])
def test_absent_ranks_do_the_same_in_groups_of_the_same_shape(tmp_path, ranks):
    profile = read_kineto(Job(two_axes, 4).save(tmp_path, ranks))
    for network in (1, 0.2):
        assert profile.replay(network).time == pytest.approx(
            Job(two_axes, 4, network).span, rel=0.01
        )
    trace = ms.predict(profile.workload, ms.topology.switch(4))
    assert trace.bytes_moved == 2 * 2 * (16 + 8) * 2**20
    assert {tuple(g) for e in trace.events for g in e.groups} == {(0, 1), (2, 3), (0, 2), (1, 3)}
    assert ("cannot be taken out" in str(profile)) == (len(ranks) < 4)


def test_a_host_that_waits_for_room_in_the_queue_speeds_up_with_the_gpu(tmp_path):
    profile = read_kineto(Job(far_ahead, 2, queue=300).save(tmp_path, [0]))
    assert profile.replay(8).time == pytest.approx(Job(far_ahead, 2, 8, queue=300).span, rel=0.02)


def test_a_changed_duration_moves_exactly_what_depends_on_it(tmp_path):
    def program(gpu):
        gpu.kernel(1000, name="before")
        work = gpu.collective("allreduce", MIB, 600)
        gpu.kernel(200, name="beside")
        gpu.kernel(50, stream=11, name="elsewhere")
        gpu.wait(work)
        gpu.kernel(100, name="after")
        gpu.synchronize()
        gpu.host(300)
        gpu.kernel(10, stream=11, name="from the host")

    profile = read_kineto(Job(program, 2).save(tmp_path))
    usual, faster = (
        {s.name: s.start for s in profile.replay(n).spans if s.kind == "compute"} for n in (1, 2)
    )
    moved = {name: round((usual[name] - faster[name]) * 1e6, 6) for name in usual}
    assert moved == {"before": 0, "beside": 0, "elsewhere": 0, "after": 300, "from the host": 300}


@pytest.mark.parametrize("skew", [0, 4000, -2e6])
def test_waiting_for_a_straggler_is_no_part_of_a_transfer_whatever_the_clocks(tmp_path, skew):
    job = Job(lambda gpu: ddp(gpu, slow_rank=2), 4)
    profile = read_kineto(job.save(tmp_path, skew=skew), devices_per_node=2)
    assert profile.measured.time == pytest.approx(job.span)
    assert max(event.time for event in profile.measured.events) == pytest.approx(1000e-6)
    assert profile.measurements == [ms.Measurement("all_reduce", 2, 2, "8MiB", 300e-6)] * 8
    assert profile.replay().time == pytest.approx(job.span, rel=0.002)
    assert profile.replay().exposed_communication == pytest.approx(
        profile.measured.exposed_communication, rel=0.03
    )
    table = profile.compare()
    assert set(table["last_rank"]) == {2}
    assert max(table["waiting"]) == pytest.approx(700e-6)
    assert "Rank 2 holds the others up most" in repr(table)


def test_one_rank_cannot_tell_waiting_from_transfer_and_says_so(tmp_path):
    profile = read_kineto(Job(lambda gpu: ddp(gpu, slow_rank=1), 2).save(tmp_path) / "rank0.json")
    with pytest.warns(UserWarning, match="include waiting"):
        assert max(each.time for each in profile.measurements) == pytest.approx(1000e-6)


def test_the_comparison_finds_the_group_with_a_slow_link(tmp_path):
    machine = ms.topology.switch(4, "10GB/s", 0)
    alone = ms.estimate("all_reduce", "8MiB", ms.topology.switch(2, "10GB/s", 0)).time

    def program(gpu):
        micros = alone * 1e6 * (3 if gpu.rank >= 2 else 1)
        gpu.collective("allreduce", 8 * MIB, micros, [gpu.rank & 2, gpu.rank | 1])

    table = read_kineto(Job(program, 4).save(tmp_path)).compare(machine)
    assert dict(zip(table["ranks"], table["ratio"], strict=True)) == pytest.approx(
        {"ranks 0-1": 1, "ranks 2-3": 3}, rel=1e-3
    )
    assert "among ranks 2-3 fall furthest behind" in repr(table)


@pytest.mark.parametrize("ranks", [2, 16])
def test_collectives_are_priced_anew_and_kernels_keep_their_time(tmp_path, ranks):
    workload = read_kineto(Job(blocking, 2).save(tmp_path)).workload.resized(ranks)
    workload.save(tmp_path / "saved")
    machine = ms.hardware("dgx-h100", nodes=2) if ranks > 2 else ms.topology.switch(2, "1GB/s")
    trace = ms.predict(ms.Workload.load(tmp_path / "saved"), machine)
    expected = Job(blocking, 2, 150e-6 / ms.estimate("all_reduce", "1MiB", machine).time).span
    assert trace.time == pytest.approx(expected, rel=0.002)
    assert "keep their measured time" in trace.explain()


def test_a_collective_of_unknown_size_keeps_its_time(tmp_path):
    document = Job(blocking, 2).document(0, layout="old")
    for event in document["traceEvents"]:
        event["args"].pop("Input Dims", None)
    (tmp_path / "a.json").write_text(json.dumps(document))
    profile = read_kineto(tmp_path)
    profile.workload.resized(8).save(tmp_path / "saved")
    trace = ms.predict(ms.Workload.load(tmp_path / "saved"), ms.topology.switch(8, "1MB/s"))
    assert trace.time == pytest.approx(profile.measured.time, rel=0.002)
    assert [(e.collective, e.nbytes, e.estimate) for e in trace.events] == [
        ("all_reduce", 0, None)
    ] * 6
    assert "6 collectives of unknown size" in trace.explain()
    assert profile.measurements == []


@pytest.mark.parametrize(
    ("name", "collective", "mebibytes"),
    [
        ("_allgather_base", "all_gather", 4),
        ("allgather_into_tensor_coalesced", "all_gather", 4),
        ("_reduce_scatter_base", "reduce_scatter", 1),
        ("all_to_allv", "all_to_all", 1),
        ("reduce", "reduce", 1),
        ("allreduce_barrier", "barrier", 0),
    ],
)
@pytest.mark.parametrize("layout", ["new", "old"])
def test_sizes_are_those_of_nccl_tests(tmp_path, layout, name, collective, mebibytes):
    job = Job(lambda gpu: gpu.collective(name, MIB, 50), 4)
    (found,) = read_kineto(job.save(tmp_path, layout=layout)).measurements
    assert (found.collective, found.nbytes) == (collective, mebibytes * 2**20)


def test_a_long_list_of_ranks_that_is_cut_short_is_found_from_its_stride(tmp_path):
    cut = {
        "Process Group Ranks": "[0, 2, 4, ..., 62]",
        "Global rank start": 0,
        "Global rank stride": 2,
    }
    job = Job(lambda gpu: gpu.rank or gpu.collective("allreduce", 1, 9, range(0, 64, 2), **cut), 64)
    (event,) = read_kineto(job.save(tmp_path, [0])).replay().events
    assert event.groups.tolist() == [list(range(0, 64, 2)), list(range(1, 64, 2))]


def test_a_pipelines_bubble_shrinks_with_its_messages(tmp_path):
    def stage(gpu):
        for _ in range(3):
            if gpu.rank:
                gpu.wait(gpu.collective("recv", MIB, 200))
            gpu.kernel(500)
            if not gpu.rank:
                gpu.wait(gpu.collective("send", MIB, 200))

    profile = read_kineto(Job(stage, 2).save(tmp_path))
    assert profile.replay(4).time == pytest.approx(Job(stage, 2, 4).span, rel=0.01)
    for trace in (
        profile.measured,
        profile.replay(),
        ms.predict(profile.workload, ms.topology.switch(2)),
    ):
        assert trace.traffic.tolist() == [[0, 3 * 2**20], [0, 0]]


def kernel(name, ts, dur, tid=7, cat="kernel"):
    return {"ph": "X", "cat": cat, "name": name, "pid": 0, "tid": tid, "ts": ts, "dur": dur}


def test_measured_figures_by_hand(tmp_path):
    listed = [
        kernel("void a<int>(int)", 100, 50),
        kernel("b", 140, 30),  # it starts before the one ahead of it has ended
        kernel("ncclKernel_AllReduce", 160, 100, tid=8),
        kernel("Memcpy DtoD", 200, 100, cat="gpu_memcpy"),
        kernel("multimem_all_reduce_kernel", 400, 10),
        kernel("nccl:all_reduce", 160, 100, cat="gpu_user_annotation"),
        kernel("odd", 0, 999, cat="novelty"),
    ]
    (tmp_path / "a.json.gz").write_bytes(
        gzip.compress(json.dumps({"traceEvents": listed}).encode())
    )
    profile = read_kineto(tmp_path / "a.json.gz")
    trace = profile.measured
    found = trace.time, trace.clocks[0].compute, trace.exposed_communication
    assert found == pytest.approx((310e-6, 80e-6, 90e-6))
    assert profile.replay().time == pytest.approx(310e-6, rel=0.02)
    assert "multimem_all_reduce_kernel (1)" in str(profile)
    assert "novelty (1)" in str(profile)
    assert "No wait explains 2 stalls" in str(profile)


def test_a_step_holds_what_was_launched_in_it(tmp_path):
    folder = Job(ddp, 2).save(tmp_path)
    whole, one = read_kineto(folder), read_kineto(folder, step=4)
    assert whole.steps == (3, 4)
    assert len(one.replay().events) == 4
    assert one.measured.clocks[0].compute == pytest.approx(whole.measured.clocks[0].compute / 2)
    with pytest.raises(ms.FormatError, match=r"no ProfilerStep#9\. It has only steps 3-4"):
        read_kineto(folder, step=9)


def test_a_trace_says_whether_it_is_measured(tmp_path):
    profile = read_kineto(Job(ddp, 2).save(tmp_path / "profile"))
    measured = profile.measured
    assert measured.is_measured
    assert not profile.replay().is_measured
    measured.save(tmp_path / "perfetto.json")
    measured.report(tmp_path / "report.html")
    texts = [(tmp_path / name).read_text() for name in ("perfetto.json", "report.html")]
    for text in (repr(measured), str(measured), measured.explain(), *texts):
        assert "measured" in text.lower()
        assert "predicted" not in text.lower()
    assert ms.predict(measured.workload, ms.topology.switch(2)).time == measured.time


def without_first(name):
    def edit(document):
        listed = document["traceEvents"]
        listed.remove(next(each for each in listed if each["name"] == name))

    return edit


def resized_first(document):
    first = next(each for each in document["traceEvents"] if "In msg nelems" in each["args"])
    first["args"]["In msg nelems"] *= 2


def retimed(change):
    def edit(document):
        for each in document["traceEvents"]:
            each["ts"] = 1.7e15 + change(each["ts"] - 1.7e15)

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without_first("ncclDevKernel_Generic"), "has 8 collectives .* has 7. Events are missing"),
        (resized_first, "is all_reduce of 8 MiB .* and all_reduce of 16 MiB"),
        (without_first("ProfilerStep#4"), r"has the steps \[3, 4\] and"),
        (retimed(lambda ts: ts + 3.6e9), "apart, so they are of different runs"),
        (retimed(lambda ts: ts * 3), "one rank ends before another has begun"),
        (lambda d: d["distributedInfo"].update(world_size=4), "of different runs: .* job of 4"),
        (lambda d: d["distributedInfo"].update(rank=0), "both of rank 0"),
        (lambda d: d["distributedInfo"].update(rank=2), "in a job of only 2"),
        (lambda d: d.update(traceEvents=[kernel("aten::mm", 0, 1, cat="cpu_op")]), "no GPU events"),
        (lambda d: d.update(traceEvents=[kernel("k", 0, -1)]), "negative duration"),
        (lambda d: d.update(traceEvents=[kernel("k", None, 1)]), "lacks its ts"),
        (lambda d: d.update(traceEvents=[kernel("k", "soon", 1)]), r"traceEvents\[0\].ts"),
    ],
)
def test_files_that_do_not_fit_are_refused_with_the_cause(tmp_path, edit, message):
    job = Job(ddp, 2)
    job.save(tmp_path)
    edit(document := job.document(1))
    (tmp_path / "rank1.json").write_text(json.dumps(document))
    with pytest.raises(ms.FormatError, match=message):
        read_kineto(tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-40], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: gzip.compress(data)[:-40], "cut short"),
        (lambda data: gzip.compress(data + b" " * 2**20), "unpacks past the limit"),
        (lambda data: b"rank,time\n", "not JSON"),
        (lambda data: b'{"layers": 2}', 'no "traceEvents"'),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, monkeypatch, spoil, message):
    monkeypatch.setattr(events, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "a").write_bytes(spoil(json.dumps(Job(blocking).document(0)).encode()))
    with pytest.raises(ms.FormatError, match=message):
        read_kineto(tmp_path / "a")


@pytest.mark.parametrize("network", [0, -1, math.nan, "2"])
def test_a_network_factor_must_be_positive(tmp_path, network):
    with pytest.raises(ms.WorkloadError, match="network is a factor"):
        read_kineto(Job(blocking).save(tmp_path)).replay(network)
