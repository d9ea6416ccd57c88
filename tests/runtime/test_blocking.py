"""A rank behaves as a process does: it may block in any way, and have threads of its own."""

import asyncio
import contextlib
import multiprocessing
import os
import queue
import random
import select
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from time import sleep as imported_sleep

import numpy as np
import pytest

import meshsim as ms
from meshsim import DeadlockError, MismatchError


@pytest.fixture(autouse=True)
def everything_is_put_back():
    def state():
        return time.sleep, queue.SimpleQueue, dict(vars(threading.Thread))

    before = state()
    yield
    assert state() == before
    assert not [t for t in threading.enumerate() if t.name.startswith("meshsim-rank")]


def polling(pause):
    def wait():
        while not flag:
            pause()

    flag = []
    return wait, lambda: flag.append(1)


def held_lock():
    (lock := threading.Lock()).acquire()
    return lock.acquire, lock.release


def pipe():
    def wait():
        select.select([source], [], [])
        os.close(source)

    source, sink = os.pipe()
    return wait, lambda: os.close(sink)


WAYS = {
    "sleep": lambda: polling(lambda: time.sleep(0.002)),
    "sleep(0)": lambda: polling(lambda: time.sleep(0)),
    "sleep, imported": lambda: polling(lambda: imported_sleep(0.02)),
    "asyncio": lambda: polling(lambda: asyncio.run(asyncio.sleep(0.1))),
    "event": lambda: ((event := threading.Event()).wait, event.set),
    "semaphore": lambda: ((count := threading.Semaphore(0)).acquire, count.release),
    "barrier": lambda: (threading.Barrier(2).wait,) * 2,
    "queue": lambda: ((box := queue.Queue()).get, lambda: box.put(1)),
    "simple queue": lambda: ((box := queue.SimpleQueue()).get, lambda: box.put(1)),
    "future": lambda: ((future := Future()).result, lambda: future.set_result(1)),
    "process event": lambda: ((event := multiprocessing.Event()).wait, event.set),
    "lock": held_lock,
    "pipe": pipe,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_rank_that_blocks_lets_the_others_run_and_then_waits_for_its_turn(way):
    (wait, release), order = WAYS[way](), []

    def program(comm):
        if comm.rank == 0:
            wait()
        else:
            release()
            end = time.monotonic() + 0.03  # long enough for rank 0 to go on, if it could
            while time.monotonic() < end:
                pass
        order.append(comm.rank)
        return int(comm.all_reduce(1))

    assert ms.spmd(program, 2, timeout=20) == [2, 2]
    assert order == [1, 0]


def test_sleeps_take_their_time_and_end_in_order():
    def program(comm):
        start = time.monotonic()
        time.sleep(seconds := 0.01 * (4 - comm.rank))
        order.append(comm.rank)
        return time.monotonic() - start >= seconds

    order = []
    assert all(ms.spmd(program, 4))
    assert order == [3, 2, 1, 0]


def test_pythons_own_timeouts_expire():
    def program(comm):
        with pytest.raises(queue.Empty):
            queue.SimpleQueue().get(timeout=0.01)
        with pytest.raises(TimeoutError):
            Future().result(0.01)
        return threading.Event().wait(0.01)

    assert ms.spmd(program, 2) == [False, False]


@pytest.mark.parametrize("seed", [None, 1])
def test_polling_is_no_deadlock_while_a_rank_sleeps(monkeypatch, seed):
    monkeypatch.setattr("meshsim.runtime.scheduler.MAX_IDLE_POLLS", 20)

    def program(comm):
        if comm.rank == 2:
            for _ in range(5):
                time.sleep(0.005)
        request = comm.broadcast(comm.rank, 2, async_op=True)
        while not request.done():
            pass
        return int(request.wait())

    assert ms.spmd(program, 3, seed=seed) == [2, 2, 2]


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_a_ranks_threads_communicate_beside_it(seed):
    def program(comm):
        twin = comm.clone()
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(lambda: [int(twin.all_reduce(i)) for i in range(3)])]
            own = int(comm.all_reduce(comm.rank))
            futures.append(pool.submit(comm.all_reduce, 10))
            return own, futures[0].result(), int(futures[1].result())

    with ms.trace() as t:
        assert ms.spmd(program, 3, seed=seed) == [(3, [0, 3, 6], 30)] * 3
    assert len(t.events) == 5


def test_a_rank_may_spin_while_its_thread_works_and_need_not_join_it():
    def program(comm):
        (thread := threading.Thread(target=lambda: None)).start()
        while thread.is_alive():
            pass
        threading.Thread(target=lambda: sums.append(int(comm.all_reduce(1)))).start()

    sums = []
    ms.spmd(program, 2, timeout=20)
    assert sums == [2, 2]


def test_each_rank_has_its_own_workers_in_a_shared_pool():
    def program(comm):
        with pool:
            return int(pool.submit(comm.all_reduce, comm.rank).result())

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(int, 4).result(20) == 4
        assert ms.spmd(program, 3, timeout=20) == [3, 3, 3]
        assert pool.submit(int, 5).result(20) == 5


def test_background_threads_do_not_hide_a_deadlock():
    def program(comm):
        threading.Thread(target=over.wait, args=(60,), daemon=True).start()
        (pool := ThreadPoolExecutor(1)).submit(int).result()
        return pool if comm.rank else comm.barrier()

    over = threading.Event()
    with pytest.raises(DeadlockError, match="0 waits in barrier"):
        ms.spmd(program, 2, timeout=20)
    over.set()


def test_an_event_that_nobody_sets(monkeypatch):
    monkeypatch.setattr(threading, "enumerate", list)  # other tests may have left threads
    with pytest.raises(DeadlockError, match=r"rank 1 waits, but not in a call\n.*Event\(\).wait"):
        ms.spmd(lambda comm: threading.Event().wait() if comm.rank else comm.barrier(), 2)


def test_an_event_that_is_set_from_outside_the_run():
    event = threading.Event()
    threading.Timer(0.05, event.set).start()
    assert ms.spmd(lambda comm: event.wait(), 2) == [True, True]


@pytest.mark.parametrize("pause", [lambda s: time.sleep(s), imported_sleep])
def test_a_time_limit_ends_a_rank_that_polls_for_ever(pause):
    def program(comm):
        while comm.rank:
            pause(0.05)

    # The limit may pass during a sleep, or just after one.
    in_the_loop = r"in program\n *(pause\(0.05\)|while comm.rank:)"
    with pytest.raises(DeadlockError, match=rf"time limit.*Rank 1(.*\n)*.*{in_the_loop}"):
        ms.spmd(program, 2, timeout="200ms")


def in_finally(comm, work):
    try:
        work()
    finally:
        comm.barrier()


def with_a_careful_finally(comm, work):
    try:
        work()
    finally:
        try:
            comm.barrier()
        except RuntimeError:
            print("the others are gone")


def raised_again(comm, work):
    try:
        work()
    except KeyError:
        comm.recv()
        raise


def on_exit(comm, work):
    with contextlib.ExitStack() as stack:
        stack.callback(comm.barrier)
        work()


def in_generator(comm, work):
    @contextlib.contextmanager
    def together():
        try:
            yield
        finally:
            comm.barrier()

    with together():
        in_finally(comm, work)


@pytest.mark.parametrize(
    "guarded", [in_finally, with_a_careful_finally, raised_again, on_exit, in_generator]
)
@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_an_error_is_not_lost_in_its_clean_up(guarded, culprit):
    def program(comm):
        guarded(comm, lambda: {}["lost"] if comm.rank == culprit else comm.all_reduce(1))

    with pytest.raises(KeyError, match=f"lost(.*\n)+Raised on rank {culprit} of 3"):
        ms.spmd(program, 3)


def test_an_error_that_was_handled_is_only_mentioned():
    def program(comm):
        try:
            comm.all_reduce({0: 1}[comm.rank])
        except KeyError:
            with contextlib.nullcontext():
                comm.barrier()

    with pytest.raises(MismatchError, match=r"Rank 1 was handling KeyError\(1\)"):
        ms.spmd(program, 2)


@pytest.mark.parametrize("seed", range(6))
def test_messages_match_as_a_search_from_the_oldest_would(seed):
    """Ranks 0 and 1 send 20 each to rank 2, which asks before that or after."""
    draw = random.Random(seed)
    sent = [(rank, draw.randrange(3), 20 * rank + i) for rank in (0, 1) for i in range(20)]
    asked, expected, left = [], [], list(sent)
    while left:
        asked.append([draw.choice([None, part]) for part in draw.choice(left)[:2]])
        fit = (m for m in left if all(a in (None, b) for a, b in zip(asked[-1], m, strict=False)))
        left.remove(first := next(fit))
        expected.append(first[2])

    def program(comm):
        if seed % 2 and comm.rank < 2:
            time.sleep(0.001)
        requests = [comm.isend(x, 2, tag) for rank, tag, x in sent if rank == comm.rank]
        return [each.wait() for each in requests or [comm.irecv(*each) for each in asked]]

    assert np.array_equal(ms.spmd(program, 3)[2], expected)
