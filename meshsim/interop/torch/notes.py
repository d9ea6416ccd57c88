"""What a user should be told at the end of a run, besides its trace."""

from collections import Counter

from meshsim.errors import counted, name_ranks
from meshsim.interop.torch.processes import Process
from meshsim.runtime.endpoint import rank_of
from meshsim.runtime.launch import RunResult
from meshsim.support.call_sites import CallSite


class RunNotes:
    def __init__(self) -> None:
        self.outcome = RunResult([], ())
        self.guesses: Counter[CallSite] | None = None
        self.steps = 0
        self._looked: CallSite | None = None
        self._has_gpu = False
        self._has_communicated = False

    def add(self, process: Process) -> None:
        self._looked = self._looked or process.looked_for_a_gpu
        self._has_gpu = process.has_gpu
        self.steps = max(self.steps, process.steps.count)
        self._has_communicated |= rank_of(process.comm).calls_made > 0

    def doubts(self) -> list[str]:
        """What a run with shapes only had to make up."""
        lines = []
        if self.guesses:
            lines.append("These lines read values that do not exist, and got a placeholder:")
            lines += [
                f"  {site.quoted()}  ({counted(n, 'time')})" for site, n in self.guesses.items()
            ]
        if self.outcome.doubted:
            lines.append(
                "Ranks that were guessed to be alike were not, and are too many to run. The "
                f"busiest that ran stands for {name_ranks(self.outcome.doubted)}."
            )
        return lines

    def lines(self) -> list[str]:
        lines = []
        size = len(self.outcome.results)
        if len(self.outcome.ran) < size:
            lines.append(f"It ran {name_ranks(self.outcome.ran)}, to stand for all {size:,}.")
        lines += self.doubts()
        advice = "" if self._has_gpu else " If it is written for GPUs, run it with --device cuda."
        if self._looked:
            lines.append(f"The script looked for a GPU at {self._looked}, and found none.{advice}")
        if size > 1 and not self._has_communicated:
            lines.append(
                f"The ranks never communicated, so they were {size:,} separate jobs.{advice}"
            )
        return lines
