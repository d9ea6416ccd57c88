"""Lesson 4: the collectives, and schedules of your own."""

import meshsim as ms
from checks import WrongAnswerError, exercise, require, require_close

GROUP_SIZES = range(2, 18)


def proved_transfers(write: object, collective: str, n: int) -> list:
    require(callable(write), "The answer is a function, from a number of ranks to a schedule.")
    try:
        schedule = write(n)
        require(isinstance(schedule, ms.Schedule), "Your function should return builder.build().")
        require(
            (schedule.collective, schedule.ranks, schedule.root) == (collective, n, 0),
            f"Given {n}, start from ScheduleBuilder({collective!r}, {n}, chunks=1).",
        )
        schedule.verify()
    except ms.ScheduleError as error:
        raise WrongAnswerError(f"With {n} ranks: {error}") from None
    return list(schedule.transfers())


def require_once_a_step(transfers: list, end: str, verb: str) -> None:
    turns = {(transfer.step, getattr(transfer, end)) for transfer in transfers}
    require(len(turns) == len(transfers), f"A rank {verb} twice in one step. Share the work out.")


def require_steps(transfers: list, n: int, most: int, hint: str) -> None:
    steps = len({transfer.step for transfer in transfers})
    require(steps <= most, f"With {n} ranks you take {steps} steps, and {most} are enough. {hint}")


@exercise
def sharded_step(gigabytes: object) -> None:
    sent = 0.0
    for collective in ["all_gather", "all_gather", "reduce_scatter"]:
        ring = ms.schedule(collective, "ring", 8)
        sent += sum(16 / ring.chunks for transfer in ring.transfers() if transfer.src == 0)
    require_close(
        gigabytes, sent, "How many steps has each of the three, and how large is a chunk?"
    )


@exercise
def fast_broadcast(write: object) -> None:
    for n in GROUP_SIZES:
        transfers = proved_transfers(write, "broadcast", n)
        require_once_a_step(transfers, "src", "sends")
        require_steps(transfers, n, (n - 1).bit_length(), "Is a rank that has the data ever idle?")


@exercise
def mended_doubling(write: object) -> None:
    for n in GROUP_SIZES:
        transfers = proved_transfers(write, "all_reduce", n)
        require_once_a_step(transfers, "src", "sends")
        require_once_a_step(transfers, "dst", "receives")
        require_steps(transfers, n, n.bit_length() + 1, "Could some ranks sit out the doubling?")
