"""Every hang and every disagreement becomes an error that names the ranks and the line."""

import _thread
import contextlib
import inspect
import os
import subprocess
import sys
import threading
import traceback

import numpy as np
import pytest

import meshsim as ms
from meshsim import DeadlockError, MeshsimError, MismatchError
from meshsim.testing import Kill


@pytest.fixture(autouse=True)
def no_thread_is_left_and_the_next_run_works():
    yield
    assert not [t for t in threading.enumerate() if t.name.startswith("meshsim-rank")]
    assert ms.spmd(lambda comm: int(comm.all_reduce(1)), 2) == [2, 2]


def failure(error, program, size=2, **options):
    with pytest.raises(error) as caught:
        ms.spmd(program, size, **options)
    return str(caught.value)


def site(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_diagnosis.py:{first + next(i for i, x in enumerate(lines) if text in x)}: "


@pytest.mark.parametrize(
    ("what", "call", "both"),
    [
        ("operation", lambda c: (c.all_gather, c.all_reduce)[c.rank](1), "all_gather all_reduce"),
        ("reduction", lambda c: c.all_reduce(1, ("sum", "max")[c.rank]), "op='sum' op='max'"),
        ("root", lambda c: c.broadcast(1, c.rank), "root=0 root=1"),
        ("shape", lambda c: c.all_reduce(np.ones(((2, 3), (3, 2))[c.rank])), "[2, 3] [3, 2]"),
        ("shape", lambda c: c.broadcast(np.ones(c.rank + 1)), "[1] [2]"),
        ("dtype", lambda c: c.all_gather(np.ones(1, ("i4", "f4")[c.rank])), "int32 float32"),
        ("split", lambda c: c.reduce_scatter(np.ones((2, 3 << c.rank))), "[3], [6],"),
        ("label", lambda c: c.all_reduce(1.0, "mean", label=("loss", "acc")[c.rank]), "loss acc"),
        ("algorithm", lambda c: c.all_reduce(1, algorithm=("ring", "chain")[c.rank]), "ring chain"),
        ("pairs", lambda c: c.permute(1, [(c.rank, 0)]), "(0, (1,"),
        ("operation", lambda c: c.clone() if c.rank else c.split(0), "clone split"),
    ],
)
def test_a_disagreement_names_both_sides(what, call, both):
    message = failure(MismatchError, call)
    assert f"disagree on the {what} of collective #0" in message
    assert all(word in message for word in [*both.split(), "rank 0:", "rank 1:"])


def test_ranks_that_log_different_keys():
    def program(comm):
        for _ in range(2 - comm.rank):
            comm.all_reduce(1.0)
        comm.barrier()

    lines = failure(MismatchError, program).splitlines()
    assert "collective #1" in lines[0]
    assert lines[1] == "  rank 0: all_reduce(float64[], op='sum')"
    assert lines[2].endswith(site(program, "all_reduce") + "comm.all_reduce(1.0)")
    assert lines[3] == "  rank 1: barrier()"
    assert site(program, "barrier") in lines[4]


def test_keys_in_another_order_pass_without_labels_as_on_hardware():
    def program(comm):
        metrics = [("loss", 1.0), ("acc", 100.0)][:: -1 if comm.rank else 1]
        return {key: float(comm.all_reduce(value, "mean")) for key, value in metrics}

    assert ms.spmd(program, 2) == [{"loss": 50.5, "acc": 50.5}] * 2


def test_calls_in_another_order_fail_before_data_moves():
    buffers = [np.ones(2), np.ones(2)]

    def program(comm):
        x = buffers[comm.rank]
        calls = [lambda: comm.all_reduce(x, out=x), lambda: comm.all_to_all(x, out=x)]
        for call in calls[:: -1 if comm.rank else 1]:
            call()

    assert "disagree on the operation" in failure(MismatchError, program)
    assert np.all(buffers == np.ones(2))


def test_all_to_all_splits_that_disagree_name_the_pair_and_both_counts():
    def program(comm):
        comm.all_to_all([np.ones((1, 3))] * 2, out=[np.empty((1 + comm.rank, 3)), np.empty((1, 3))])

    message = failure(MismatchError, program)
    assert (
        "rank 0 sends float64[1, 3] (3 elements) to rank 1, which expects float64[2, 3]" in message
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": np.empty(3)}, "expects float64[3]"),
        ({"out": np.empty(2, np.int64)}, "expects int64[2]"),
        ({"out": np.empty(3, np.uint8), "raw": True}, "expects uint8[3]"),
        ({"label": "b"}, "label"),
    ],
)
def test_a_message_that_is_not_the_one_expected(options, message):
    def program(comm):
        return comm.recv(0, **options) if comm.rank else comm.send(np.ones(2), 1, label="a")

    assert message in failure(MismatchError, program)


def test_a_rank_cannot_swallow_a_mismatch():
    def program(comm):
        with contextlib.suppress(BaseException):
            comm.all_reduce(1, ("sum", "max")[comm.rank])

    assert "reduction" in failure(MismatchError, program)


def test_a_mismatch_is_found_even_if_some_never_arrive():
    message = failure(MismatchError, lambda c: c.rank < 2 and c.broadcast(1, c.rank), 3)
    assert "root" in message


def test_a_skipped_collective():
    def program(comm):
        if comm.rank != 511:
            comm.barrier()

    lines = failure(DeadlockError, program, 512).splitlines()
    assert lines[1] == "  ranks 0-510 wait in barrier, collective #0 of group 'world', for rank 511"
    assert site(program, "barrier") in lines[2]
    assert lines[3:] == ["  rank 511 has returned"]


def test_a_ring_of_sends_shows_its_cycle():
    message = failure(DeadlockError, lambda c: c.send(1, (c.rank + 1) % c.world_size), 512)
    assert "ranks 0-511 wait in send with tag 0" in message
    assert "rank 0 for rank 1; rank 1 for rank 2" in message
    assert "0 -> 1 -> 2 -> ... -> 0" in message
    assert len(message.splitlines()) < 8


def test_groups_entered_in_opposite_orders():
    def program(comm):
        for axis in "xy" if sum(comm.coordinate) % 2 else "yx":
            comm[axis].barrier()

    message = failure(DeadlockError, program, ms.Mesh({"x": 2, "y": 2}))
    assert "ranks 0, 3 wait in barrier, collective #0 of group 'y'" in message
    assert "0 -> 1 -> 3 -> 2 -> 0" in message


@pytest.mark.parametrize(
    ("error", "program"),
    [
        (MismatchError, lambda c: c.all_reduce(np.ones(c.rank))),
        (MismatchError, lambda c: c.broadcast(1, c.rank)),
        (DeadlockError, lambda c: c.recv(c.rank, tag=c.rank)),
        (MismatchError, lambda c: c.isend(1, 0, tag=c.rank)),
    ],
)
def test_a_report_fits_a_screen_even_if_all_ranks_differ(error, program):
    lines = failure(error, program, 256).splitlines()
    assert len(lines) < 25
    assert max(map(len, lines)) < 200


def test_an_exception_surfaces_with_its_type_traceback_and_rank():
    cleaned = []

    def program(comm):
        try:
            if comm.rank == 2:
                raise KeyError("lost")
            comm.all_reduce(1)
        finally:
            cleaned.append(comm.rank)

    with pytest.raises(KeyError, match="lost") as caught:
        ms.spmd(program, 3)
    assert caught.value.__notes__ == ["Raised on rank 2 of 3."]
    assert traceback.extract_tb(caught.tb)[-1].line == 'raise KeyError("lost")'
    assert sorted(cleaned) == [0, 1, 2]


def test_a_failure_gives_the_seed_that_replays_it():
    assert "seed=7" in failure(DeadlockError, lambda comm: comm.recv(), seed=7)
    with pytest.raises(ZeroDivisionError, match="seed=7"):
        ms.spmd(lambda comm: 1 / 0, 2, seed=7)


def test_unfinished_communication():
    def program(comm):
        comm.barrier(async_op=True)
        if comm.rank:
            comm.isend(1, 0, tag=4)

    message = failure(MismatchError, program)
    assert "ranks 0-1: barrier, collective #0 of group 'world': the request was never" in message
    assert "rank 1: send with tag 4 of group 'world': the message was never received" in message
    assert site(program, "isend") in message


@pytest.mark.parametrize(
    "start",
    [
        lambda comm, x: comm.all_reduce(x, async_op=True),
        lambda comm, x: comm.all_to_all([x, x], async_op=True),
        lambda comm, x: comm.irecv(0, out=x) if comm.rank else comm.isend(x.copy(), 1),
        lambda comm, x: comm.isend(x, 0) if comm.rank else comm.irecv(1),
    ],
)
def test_a_buffer_changed_in_flight(start):
    def program(comm):
        x = np.zeros(4)[::2]
        request = start(comm, x)
        x[1] = comm.rank
        request.wait()

    message = failure(MismatchError, program)
    assert "rank 1 changed a buffer, float64[2], while it was in flight" in message
    assert site(program, "wait") in message


def test_a_destroyed_communicator():
    def program(comm):
        twin = comm.clone()
        twin.destroy()
        comm.barrier()
        twin.barrier()

    message = failure(MismatchError, program)
    assert site(program, "twin.destroy") in message
    assert site(program, "twin.barrier") in message


def test_a_communicator_belongs_to_its_rank():
    shared = {}
    assert "belongs to rank 0" in failure(MeshsimError, lambda c: shared.setdefault(0, c).barrier())
    with pytest.raises(MeshsimError, match="not after the run"):
        shared[0].barrier()
    with pytest.raises(MeshsimError, match="only inside a program"):
        ms.create_world(1, 0)


def test_worlds_that_clash_or_stay_short():
    assert "as its rank 0" in failure(MismatchError, lambda comm: ms.create_world(2, 0))
    assert "one size" in failure(MismatchError, lambda c: ms.create_world(2 + c.rank, c.rank), 3)
    assert "create_world(2" in failure(DeadlockError, lambda c: c.rank or ms.create_world(2, 0))


def test_polling_for_ever(monkeypatch):
    monkeypatch.setattr("meshsim.runtime.scheduler.MAX_IDLE_POLLS", 500)

    def program(comm):
        request = comm.irecv(1 - comm.rank)
        while not request.done():
            pass

    assert "ranks 0-1 poll in recv" in failure(DeadlockError, program)


def spin(comm):
    while comm.rank:
        with contextlib.suppress(Exception):
            sum(range(100))
    comm.barrier()


def test_a_time_limit_shows_the_rank_that_spins():
    message = failure(DeadlockError, spin, timeout="300ms")
    assert "Rank 1 was running" in message
    assert "in spin" in message


@pytest.mark.parametrize("communicates", [False, True])
def test_ctrl_c(communicates):
    def program(comm):
        if comm.rank == 1:
            _thread.interrupt_main()
        while communicates:
            comm.barrier()
        spin(comm)

    with pytest.raises(KeyboardInterrupt):
        ms.spmd(program, 8)


def test_a_killed_rank():
    def program(comm):
        for _ in range(3):
            comm.barrier()
        return comm.rank or comm.isend(1, 0)

    message = failure(DeadlockError, program, 4, faults=[Kill(2, call=3)])
    assert "ranks 0-1, 3 wait in barrier, collective #2 of group 'world', for rank 2" in message
    assert "rank 2 was killed at its call 3" in message
    assert ms.spmd(program, 3, faults=[Kill(0, call=4)]) == [None, 1, 2]


@pytest.mark.slow
def test_a_call_site_in_a_notebook_is_its_cell(tmp_path):
    cell = "import meshsim as ms\nms.spmd(lambda comm: comm.rank or comm.barrier(), 2)"
    script = f"import IPython; IPython.InteractiveShell.instance().run_cell({cell!r}, True)"
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "at In[1], line 2: ms.spmd(" in shown
