"""Running a program in a process of its own, without importing torch again for each.

The process is forked from a server that has imported torch, and nothing of meshsim.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import sys

_SECONDS = 300
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor"])


def _run(folder, program, arguments, imports):
    gc.freeze()  # or each collection would walk all of torch, and copy its pages
    gc.set_threshold(50_000, 20, 100)
    os.chdir(folder)
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    importlib.import_module("torch").set_num_threads(1)
    for name in imports:
        importlib.import_module(name)
    with open("stdout", "w") as file:
        os.dup2(file.fileno(), 1)
    sys.argv = [program, *arguments]
    run = runpy.run_path if program.endswith(".py") else runpy.run_module
    run(program, run_name="__main__")


def output_of(folder, program, *arguments, imports=()):
    """What a script or a module prints. Processes that it forks will have `imports` already."""
    given = folder, str(program), [str(each) for each in arguments], imports
    process = _context.Process(target=_run, args=given)
    process.start()
    try:
        process.join(_SECONDS)
        assert process.exitcode == 0
    finally:
        process.terminate()
    return (folder / "stdout").read_text()
