"""Lesson 13: reading a profile."""

import tempfile
from numbers import Integral

import numpy as np
from made_up_profile import BUCKET_BYTES, write_profile

import meshsim as ms
from checks import exercise, require, require_close

MYSTERY = {"slowness": [1.1, 1, 1.2, 1.05, 1.6, 1.15], "transfer": 14_000}


def _profile(**job):
    with tempfile.TemporaryDirectory() as folder:
        write_profile(folder, **job)
        return ms.formats.read_kineto(folder)


def mystery_durations():
    """Of the NCCL kernels of the exercises' job, in milliseconds, with a row for each rank."""
    rows = [[] for _ in MYSTERY["slowness"]]
    for span in sorted(_profile(**MYSTERY).measured.spans, key=lambda span: span.start):
        if span.kind == "communication":
            for rank in span.ranks:
                rows[rank].append(1e3 * (span.end - span.start))
    return np.round(rows, 1)


@exercise
def straggler(answer):
    require(isinstance(answer, Integral), "The answer is a rank: a whole number.")
    clocks = _profile(**MYSTERY).measured.clocks
    slowest = max(clocks, key=lambda rank: clocks[rank].compute)
    require(answer == slowest, "A long NCCL kernel means a long wait. Who waits for nobody?")


@exercise
def link_bandwidth(answer):
    ranks = len(MYSTERY["slowness"])
    transfer = np.mean([run.time for run in _profile(**MYSTERY).measurements])
    hint = "Leave the waiting out, and count the bytes that an all-reduce of six puts on a link."
    require_close(answer, 2 * (ranks - 1) / ranks * BUCKET_BYTES / transfer, hint)


@exercise
def step_on_a_slower_network(answer):
    right = _profile(slowness=[1, 1, 1.5, 1]).replay(network=1 / 4).time
    hint = "When can the first transfer start? Is it over by the time the next bucket is full?"
    require_close(answer, right, hint, within=0.01)
