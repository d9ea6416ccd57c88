"""One device's share of one microbatch: its sizes, and the steps that blocks are written with."""

from typing import NamedTuple

from meshsim.compute import MemoryBound
from meshsim.compute.dtypes import BITS
from meshsim.models.matrices import Matrix
from meshsim.models.operations import HALF, OfWeights, Op, Splitting, chain, matmul
from meshsim.models.parallelism import Parallelism
from meshsim.models.software import Software, gradient_itemsize
from meshsim.models.transformer import Transformer


class Recipe(NamedTuple):
    """What is trained and how, whatever the plan."""

    model: Transformer
    seq: int
    software: Software
    dtype: str  # of the matmuls with the layers' weights
    imbalance: float  # the tokens of the fullest device of ep, over the mean


class Share:
    def __init__(self, recipe: Recipe, plan: Parallelism) -> None:
        self.model, self.seq, self.software, self.dtype, self.imbalance = recipe
        self.plan = plan
        hidden = self.model.hidden
        self.tokens = plan.microbatch * self.seq // plan.cp
        self.nbytes = HALF * self.tokens * hidden  # of the activation between layers
        # What each device works on, outside the matmuls that tp splits.
        self.own_tokens = self.tokens // (plan.tp if plan.sequence_parallel else 1)
        self.elements = self.own_tokens * hidden
        self.operand = min(HALF, BITS[self.dtype] / 8)  # bytes in an input of a matmul
        self.tp = Splitting("tp", plan.sequence_parallel, self.operand / HALF)

    def elementwise(self, elements: int, forward: float, backward: float, saved: float = 0) -> Op:
        """The last three are bytes for each element: read and written by each pass, and kept."""
        moved = elements * self.software.elementwise_traffic
        passes = (MemoryBound(round(moved * forward)),), (MemoryBound(round(moved * backward)),)
        return Op(*passes, round(elements * saved))

    def linear(self, tokens: int, matrix: Matrix, batch: int = 1, narrow: bool = True) -> Op:
        """A product with weights. Each microbatch adds their gradient to that of those before.

        If `narrow`, it is in the step's dtype. Routers and the head always keep 16 bits.
        """
        inputs = matrix.inputs
        outputs = matrix.outputs
        dtype = self.dtype if narrow else "bfloat16"
        forward, (of_input, *of_weights), _ = matmul(tokens, inputs, outputs, batch, dtype)
        if not self.software.fused_accumulation:
            total = HALF + 2 * gradient_itemsize(self.software)
            of_weights.append(MemoryBound(total * batch * inputs * outputs))
        backward = of_input, OfWeights(tuple(of_weights))
        if BITS[dtype] >= 16:
            return Op(forward, backward)
        casts = (self.cast(batch * tokens * width) for width in (inputs, outputs))
        return Op((next(casts), *forward), (next(casts), *backward))

    def cast(self, elements: int) -> MemoryBound:
        """Quantising. Each operand is in two products, which read it along different axes."""
        moved = (HALF + 2 * self.operand) * self.software.quantising_traffic
        return MemoryBound(round(elements * moved))

    def norm(self) -> Op:
        """It saves its input and, for the matmul that follows, its output."""
        if self.software.keeps_norms or self.plan.recompute == "full":
            return self.elementwise(self.elements, 4, 10, saved=HALF + self.operand)
        return self.elementwise(self.elements, 4, 10 + HALF, saved=HALF)

    def residual(self, inner: Op, norms_after: int) -> Op:
        """A norm, then `inner`, then bias, dropout and the residual sum in one operation."""
        mask = int(self.model.dropout)
        backward = 6 + 5 * mask + 2 * self.model.bias
        after = [self.elementwise(self.elements, 4, 6, saved=HALF)] * norms_after
        total = self.elementwise(self.elements, 6 + mask, backward, mask)
        return chain(self.norm(), inner, *after, total)
