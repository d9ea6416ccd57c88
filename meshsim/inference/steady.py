"""The arithmetic of a closed loop: as soon as a request ends, another takes its place."""

from dataclasses import dataclass
from typing import NamedTuple

from meshsim.inference.memory import Memory
from meshsim.inference.passes import Batch
from meshsim.inference.pool import Pool
from meshsim.inference.timing import Timing, screened


class Figures(NamedTuple):
    ttft: float
    tpot: float
    tokens_per_second: float


@dataclass(frozen=True, eq=False)
class ClosedLoop:
    pool: Pool  # which decodes
    concurrency: int
    separate: Pool | None = None  # which prefills, if that one does not

    @property
    def prefiller(self) -> Pool:
        return self.separate or self.pool

    def _requests(self, pool: Pool) -> int:
        """On the fullest replica."""
        return -(-self.concurrency // pool.plan.dp)

    def _filled(self, pool: Pool) -> float:
        return self.concurrency / (self._requests(pool) * pool.plan.dp)

    @property
    def _microbatches(self) -> int:
        return min(self.pool.plan.pp, self._requests(self.pool))

    @property
    def decoding(self) -> Batch:
        """One for each stage is under way. The mean request is half way through its output."""
        service = self.pool.service
        requests = -(-self._requests(self.pool) // self._microbatches)
        context = service.input_len + (service.output_len + 1) // 2
        return Batch(requests, 1, context, self._filled(self.pool))

    @property
    def prefilling(self) -> Batch:
        """Short prompts are taken several at a time."""
        pool = self.prefiller
        tokens = self.pool.service.input_len
        together = max(1, pool.service.software.prefill_tokens // tokens)
        return Batch(min(together, self._requests(pool)), tokens, tokens, self._filled(pool))

    def held(self, is_prefill: bool) -> list[Memory]:
        """By stage."""
        service = self.pool.service
        if is_prefill and self.separate:
            return self.separate.held(self.prefilling.requests, service.input_len)
        return self.pool.held(self._requests(self.pool), service.input_len + service.output_len)

    def figures(self, prefill: Timing, decode: Timing) -> Figures:
        service = self.pool.service
        prompts = self.prefilling.requests
        # A token goes through every stage, and each stage must get through every microbatch.
        step = max(decode.whole, self._microbatches * decode.stage)
        later = service.output_len - 1
        if self.separate:
            # Requests queue for prefill and for the links, if either cannot keep up.
            lanes = min(self.separate.plan.dp, self.pool.plan.dp)
            turn = max(prefill.stage / self.separate.plan.dp, prefill.transfer / lanes) / prompts
            ttft = max(prefill.whole, self.concurrency * turn - later * step)
            tpot = step
        else:
            # While one request lasts, each of the others on its replica is prefilled once.
            others = (self._requests(self.pool) - 1) * prefill.stage / prompts
            share = service.software.prefill_share if later else 0.0
            tpot = step + share * others / max(later, 1)
            # Those that are prefilled along with it are in the time of its own batch already.
            along = (prompts - 1) * prefill.stage / prompts
            ttft = prefill.whole + max(0.0, (1 - share) * others - along) + bool(others) * step
        return Figures(ttft, tpot, self.concurrency * service.output_len / (ttft + later * tpot))

    def screened(self) -> Figures:
        """The figures, from the prices of the operations. It is for one pool."""
        prefill = screened(self.pool, self.prefilling, is_prefill=True)
        return self.figures(prefill, screened(self.pool, self.decoding, is_prefill=False))
