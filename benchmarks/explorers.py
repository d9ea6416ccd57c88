"""How long each explorer takes to redraw, over every value of its controls, none seen before."""

import statistics
import time

from timing import print_machine, verdict

import meshsim as ms
from meshsim.viz import explore

MOST_STEPS = 4


def cpu_seconds(call, *arguments):
    start = time.process_time()
    call(*arguments)
    return time.process_time() - start


def values_of(control):
    if hasattr(control, "options"):
        return [value for _, value in control.options]
    return range(control.max, 0, -max(1, control.max // MOST_STEPS))


def redraws(explorer):
    """The seconds after each change to a valid choice, with one control turned at a time."""
    for control in explorer.controls.values():
        first = control.value
        for value in values_of(control):
            if value != control.value:
                seconds = cpu_seconds(setattr, control, "value", value)
                if explorer.pictures:
                    yield seconds
        control.value = first


def explorers(nodes):
    cluster = ms.hardware("dgx-h100", nodes)
    mesh = ms.Mesh({"dp": nodes, "cp": 2, "tp": 4}, cluster)
    model = "llama3-8b" if nodes < 8 else "llama3-70b"
    trained = ms.training.search(model, cluster, 16 * nodes, 4096, cp=1, progress=False)
    served = ms.inference.search(model, cluster, 2048, 512, progress=False)
    return {
        "sharding": lambda: explore.sharding((8192, 8192), mesh),
        "algorithms": lambda: explore.algorithms("all_reduce", cluster, algorithm="ring"),
        "plans, training": lambda: explore.plans(trained),
        "plans, serving": lambda: explore.plans(served),
    }


if __name__ == "__main__":
    print_machine()
    for make in explorers(1).values():  # loads the kernels and the fonts
        make()
    print(f"{'CPU seconds':<16}{'GPUs':>6}{'to open':>9}{'redraws':>9}{'median':>8}{'slowest':>9}")
    slowest = 0.0
    for nodes in (1, 8, 64):
        for name, make in explorers(nodes).items():
            start = time.process_time()
            explorer = make()
            opening = time.process_time() - start
            times = list(redraws(explorer))
            slowest = max(slowest, *times)
            print(
                f"{name:<16}{8 * nodes:>6}{opening:>9.2f}{len(times):>9}"
                f"{statistics.median(times):>8.2f}{max(times):>9.2f}"
            )
    verdict("\nThe slowest redraw", slowest, 0.5, at_most=True)
