"""A* over the graph of shardings. A move is priced only once its lower bound says it may win."""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from meshsim.arrays.resharding.bounds import Bounds
from meshsim.arrays.resharding.moves import LOCAL, Move, MoveGraph
from meshsim.arrays.resharding.prices import Prices
from meshsim.arrays.resharding.request import ReshardRequest, ReshardStage


@dataclass
class Budget:
    """It counts work and not seconds, so that a plan is the same on any computer."""

    moves: int  # to look at
    collectives: int  # transfers to route, in pricing collectives over several axes
    exchanges: int  # and in pricing exchanges


class Cost(NamedTuple):
    """Compared field by field. Whole picoseconds, so that rounding breaks no tie."""

    nbytes: int  # 0 unless that is the objective
    picoseconds: int
    calls: int


class Path(NamedTuple):
    stage: ReshardStage
    moves: tuple[Move, ...]
    cost: Cost
    peak: int


def _picoseconds(seconds: float) -> int:
    return round(seconds * 1e12)


class Search:
    def __init__(self, request: ReshardRequest, budget: Budget) -> None:
        self.request = request
        self.prices = Prices(request)
        self._graph = MoveGraph(request)
        self._bounds = Bounds(request)
        self._left = budget
        self._time_ahead: dict[ReshardStage, int] = {}
        self._settled: set[ReshardStage] = set()
        self._quickest: dict[ReshardStage, int] = {}  # the picoseconds of the best way there so far

    def shortest(self, to_beat: Cost | None = None) -> Path | None:
        """There is always a path, but maybe none that is cheaper than `to_beat`."""
        request = self.request
        order = itertools.count(0, -1)  # in a tie, go on with the latest
        start = Path(request.start, (), Cost(0, 0, 0), request.source.tile_bytes)
        # An entry is a path and a move from its end that has not been priced yet, if any.
        heap: list[tuple[tuple[int, ...], int, Path, Move | None]] = [((0, 0, 0), 0, start, None)]
        while heap:
            least, _, path, move = heapq.heappop(heap)
            if to_beat and (least >= to_beat or self._left.moves < 0):
                break
            if (move.after if move else path.stage) in self._settled:
                continue
            if move is None:
                if not self._graph.is_goal(path.stage):
                    for bound, so_far, onward in self._onward(path, least[0]):
                        heapq.heappush(heap, (bound, next(order), so_far, onward))
                elif self._keeps_its_bound(path):
                    return path
            elif self._spend_on(move, must_finish=to_beat is None):
                path = self._extended(path, move, self._cost_after(path, move))
                heapq.heappush(heap, (self._least(path), next(order), path, None))
        return None

    def _onward(
        self, path: Path, nbytes: int
    ) -> Iterator[tuple[tuple[int, ...], Path, Move | None]]:
        """An entry for each move from the end of a path, with the least that it can lead to."""
        self._settled.add(path.stage)
        if self._left.moves < 0 and not self._graph.is_on_a_sure_way(path.stage):
            return
        is_timed = self.request.objective == "time"
        last = path.moves[-1].kind if path.moves else None
        moves, looked_at = self._graph.moves(path.stage, last)
        self._left.moves -= looked_at
        _, so_far, calls_so_far = path.cost
        for move in moves:
            after = move.after
            quickest = self._quickest.get(after, math.inf)
            if so_far > quickest or after in self._settled:
                continue
            known = self.prices.known_seconds(move) if is_timed else None
            seconds = self._bounds.of_move(move) if known is None else known
            if (time := so_far + _picoseconds(seconds)) > quickest:
                continue
            ahead = self._ahead(after)
            calls = calls_so_far + (move.kind not in LOCAL)
            least = nbytes, time + ahead, calls + (ahead > 0)
            if known is None:
                yield least, path, move
            else:
                yield least, self._extended(path, move, Cost(0, time, calls)), None

    def _ahead(self, stage: ReshardStage) -> int:
        """The fewest picoseconds from a stage to the end."""
        if (ahead := self._time_ahead.get(stage)) is None:
            ahead = self._time_ahead[stage] = math.floor(self._bounds.to_finish(stage) * 1e12)
        return ahead

    def _spend_on(self, move: Move, must_finish: bool) -> bool:
        """Whether to price a move. With the budget gone, only ways that are sure to end go on."""
        graph = self._graph
        left = self._left
        if move.kind == "exchange":
            direct = (self.request.start.cuts, graph.landings[0])
            if must_finish and (move.before.cuts, move.after) == direct:
                return True
            if left.exchanges <= 0:
                return False
            left.exchanges -= self.prices.work(move)
            return True
        if must_finish and graph.is_on_a_sure_way(move.after):
            return True
        work = 0 if must_finish and len(move.axes) == 1 else self.prices.work(move)
        if left.moves < 0 or work > left.collectives:
            return False
        left.collectives -= work
        return True

    def _cost_after(self, path: Path, move: Move) -> Cost:
        nbytes, picoseconds, calls = path.cost
        if self.request.objective == "bytes":
            nbytes += self.prices.bytes_moved(move)
        if estimate := self.prices.quote(move).estimate:
            picoseconds += _picoseconds(estimate.time)
            calls += 1
        return Cost(nbytes, picoseconds, calls)

    def _extended(self, path: Path, move: Move, cost: Cost) -> Path:
        after = move.after
        # A way to the goal may still be turned down for its tiles, so none there is passed over.
        if self.request.objective == "time" and not self._graph.is_goal(after):
            time = cost.picoseconds
            self._quickest[after] = min(time, self._quickest.get(after, time))
        peak = max(path.peak, self.request.tile_of(after.cuts, after.arrived))
        return Path(after, (*path.moves, move), cost, peak)

    def _least(self, path: Path) -> tuple[int, ...]:
        """A cost that no plan which starts with this path can beat."""
        request = self.request
        nbytes, picoseconds, calls = path.cost
        is_plain = not (request.open_dimensions or request.filled)
        if request.objective == "bytes" and is_plain and not request.pending(path.stage):
            nbytes += self.prices.overlap(path.stage, self._graph.landings[0]).bytes_moved
        ahead = self._ahead(path.stage)
        return nbytes, picoseconds + ahead, calls + (ahead > 0)

    def _keeps_its_bound(self, path: Path) -> bool:
        """The default bound depends on the target, which UNCONSTRAINED leaves open until now."""
        ends = max(self.request.source.tile_bytes, self.request.tile_of(path.stage.cuts))
        return self.request.memory_limit is not None or path.peak <= ends
