"""Lesson 1: bytes over bandwidth, and the roofline."""

import meshsim as ms
from checks import exercise, require_close
from meshsim.compute import Matmul


def gather_seconds(nbytes: float, devices: int, bandwidth: str) -> float:
    switch = ms.topology.switch(devices, bandwidth, latency=0)
    return ms.estimate("all_gather", nbytes, switch).time


@exercise
def gather_time(seconds: object) -> None:
    hint = "How many bytes does one device lack? And Gb/s counts bits, not bytes."
    require_close(seconds, gather_seconds(16e9, 16, "400Gb/s"), hint)


@exercise
def break_even(tokens: object) -> None:
    width = 8192
    chip = ms.topology.DeviceType("successor", memory_bandwidth="8TB/s", flops={"bfloat16": 3e15})
    one_token = ms.compute.estimate(Matmul(width, width, width), chip).time / width
    hint = "Take the three changes in turn. Does each shorten the compute, or the gather?"
    require_close(tokens, gather_seconds(width * width, 8, "200GB/s") / one_token, hint)


@exercise
def two_stages(seconds: object) -> None:
    twins_first = gather_seconds(2e9, 2, "50GB/s") + gather_seconds(16e9, 8, "450GB/s")
    twins_last = gather_seconds(8e9, 8, "450GB/s") + gather_seconds(16e9, 2, "50GB/s")
    hint = "The first stage makes each shard larger. Which link should carry the small ones?"
    require_close(seconds, min(twins_first, twins_last), hint)
