"""`meshsim run`."""

import json
import sys
from pathlib import Path

import pytest
from oracles import oracle

import meshsim as ms

SOCKETS = Path("/proc/self/fd")


def open_sockets():
    return sum("socket:" in str(link.resolve()) for link in list(SOCKETS.iterdir()))


@pytest.mark.parametrize(
    "init",
    [
        "'nccl'",
        "'mpi'",
        "'cpu:gloo,cuda:nccl', init_method='tcp://127.0.0.1:1', rank=rank, world_size=4",
    ],
)
def test_a_torchrun_script(run, tmp_path, init):
    status, out, _ = run(
        f"""\
        class Note:
            pass
        if __name__ == "__main__":
            dist.init_process_group({init})
            print(os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"], end=" ")
            x, notes = torch.ones(256), [None] * 4
            for _ in range(3):
                dist.all_reduce(x)
            dist.all_gather_object(notes, Note())
            print(x[0].item(), all(type(note) is Note for note in notes), sys.argv[1:])
            if os.path.isdir("{SOCKETS}"):
                links = [os.path.realpath(each) for each in list(os.scandir("{SOCKETS}"))]
                print(sum("socket:" in link for link in links), "sockets")
            dist.destroy_process_group()
            sys.exit(0)
        """,
        *["--ranks", "4", "--hardware", "dgx-h100", "--nodes", "2", "--trace", "t.json"],
        *["--plot", "t.svg"],
        arguments=["--ranks", "-h"],
    )
    assert not status
    for rank in range(4):
        assert f"[rank {rank}] {rank % 2} 4 64.0 True ['--ranks', '-h']\n" in out
    row = next(line for line in out.splitlines() if line.startswith("all_reduce"))
    assert row.split()[1:5] + row.split()[-1:] == ["world", "3", "1", "KiB", "job.py:11"]
    assert "declares no compute" in out
    assert not SOCKETS.is_dir() or f"[rank 0] {open_sockets()} sockets" in out
    entries = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {entry["pid"] for entry in entries} == {0, 1, 8, 9}
    assert "all_reduce over world" in (tmp_path / "t.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("if rank: sys.exit(7)", 7, "status 7. Raised on rank 1"),
        ("sys.exit('bad config')", 1, "bad config"),
        ("x = 1 / (1 - rank)", 1, 'job.py", line 4'),
        ("x = (", 1, "SyntaxError"),
        ("dist.init_process_group(); rank or dist.barrier()", 1, "at job.py:4: dist.init_pro"),
        ("torch.cuda.set_device(rank)", 1, "asks for CUDA"),
        ("dist.init_process_group(device_id=torch.device('cuda', 0))", 1, "asks for CUDA"),
    ],
)
def test_a_failing_rank_sets_the_exit_status(run, tmp_path, source, status, message):
    found, _, err = run(source)
    assert found == status
    assert message in err
    assert "scheduler.py" not in err


@pytest.mark.slow
def test_compiled_code_runs_as_it_is_written(run):
    source = """
        dist.init_process_group()
        @torch.compile
        def total(x):
            dist.all_reduce(x)
            return x + 1
        print(total(torch.tensor([rank + 1])).item())
    """
    assert run(source)[1].count("] 4\n") == 2


def test_accelerate_sees_each_rank(run):
    accelerate = oracle("accelerate")
    source = """
        from accelerate import Accelerator
        job = Accelerator(cpu=True)
        print(job.process_index, job.gather(torch.tensor([rank])).tolist())
    """
    for _ in range(2):
        out = run(source)[1]
        assert all(f"[rank {rank}] {rank} [0, 1]\n" in out for rank in range(2))
    assert not accelerate.state.is_initialized()


def test_what_a_module_imports_in_one_run_works_after_it(run, tmp_path, torch):
    (tmp_path / "keeps_names.py").write_text(
        "from torch.cuda import is_available, set_device\n"
        "from torch.distributed import TCPStore\n"
        "def store() -> TCPStore | None: return TCPStore('127.0.0.1', 1, 2, False)\n"
    )
    for _ in range(2):
        source = "import keeps_names; print(keeps_names.store().add('visits', 1))"
        out = run(source, "--ranks", "2", "--shared", "keeps_names")[1]
        assert "[rank 0] 1\n[rank 1] 2\n" in out
    kept = sys.modules.pop("keeps_names")
    assert kept.set_device(-1) is None  # torch's own, which ignores a negative device
    assert kept.is_available() == torch.cuda.is_available()


def test_a_rank_silences_only_itself(run):
    source = """
        import builtins
        dist.init_process_group()
        if rank:
            builtins.print = lambda *args: None
        dist.barrier()
        print("heard", end="") if rank == 0 else print("not heard")
    """
    out = run(source, "--ranks", "16", "--hardware", "dgx-a100")[1]
    assert [line for line in out.splitlines() if "heard" in line] == ["[rank 0] heard"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ranks 0", "--ranks"),
        ("--ranks 3 --hardware dgx-h100 --nodes 2", "evenly"),
        ("--ranks 17 --hardware dgx-h100 --nodes 2", "more nodes"),
        ("--ranks 2 --trace missing/t.json", "no folder"),
    ],
)
def test_bad_options_stop_it_before_it_runs(run, options, message):
    status, out, err = run("print('ran')", *options.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


@pytest.mark.slow
def test_a_saved_run_predicts_what_running_it_there_does(run, tmp_path):
    source = """\
        from meshsim.interop.torch import communicator
        dist.init_process_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
        communicator().compute(flops=1e10)
        model(torch.ones(256)).sum().backward()
        """
    for machine in ("dgx-h100", "mi300x"):
        where = ["--ranks", "4", "--hardware", machine, "--nodes", "2"]
        status, out, _ = run(source, *where, "--save", machine, "--report", "r.html")
        assert not status
    there = ms.predict(ms.Workload.load(tmp_path / "dgx-h100"), ms.hardware("mi300x", 2))
    assert str(there) in out
    assert "4 ranks on mi300x(2x8)" in (tmp_path / "r.html").read_text("utf-8")
