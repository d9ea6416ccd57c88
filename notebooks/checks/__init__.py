"""The checks of the course's exercises, in one module for each lesson.

A check works the right answer out with meshsim or NumPy, and gives a hint if yours is another.
"""

import functools
import math
from collections.abc import Callable
from numbers import Real


class WrongAnswerError(AssertionError):
    def _render_traceback_(self) -> list[str]:
        """Jupyter shows this in place of a traceback, whose lines would give the answer away."""
        return [f"Not right yet. {self}"]


def exercise(check: Callable[..., None]) -> Callable[..., None]:
    """Let a lesson run from top to bottom while its answers are still `...`."""

    @functools.wraps(check)
    def checked(*answers: object) -> None:
        if any(answer is ... for answer in answers):
            print("Not answered yet: put your answer in place of the `...`.")
            return
        check(*answers)
        print("Right.")

    return checked


def require(holds: object, hint: str) -> None:
    if not holds:
        raise WrongAnswerError(hint)


def require_close(answer: object, right: float, hint: str, within: float = 0.02) -> None:
    if not isinstance(answer, Real):
        raise WrongAnswerError(f"The answer is a number, and yours is a {type(answer).__name__}.")
    side = "too high" if answer > right else "too low"
    require(math.isclose(answer, right, rel_tol=within), f"{float(answer):.4g} is {side}. {hint}")
