"""Lesson 9: deadlocks and testing."""

import numpy as np

import meshsim as ms
from checks import WrongAnswerError, exercise, require


def _results(function, inputs, hint_if_stuck):
    """What each rank returns from `function(comm, its input)`."""
    require(callable(function), "The answer is a function of `comm` and one more argument.")
    try:
        return ms.spmd(lambda comm: function(comm, inputs[comm.rank]), len(inputs))
    except (ms.DeadlockError, ms.MismatchError) as error:
        raise WrongAnswerError(f"On {len(inputs)} ranks, {error}\n{hint_if_stuck}") from None


def _listed(results):
    return ", ".join(map(str, results))


def _are_close(results, right):
    try:
        return np.allclose(np.array(results, float).ravel(), right)
    except (TypeError, ValueError):
        return False


@exercise
def mean_of_all(function):
    for lists in ([[1.0, 2.0], [3.0], [4.0, 5.0], []], [[], [7.0, -1.0, 0.5], [2.0]]):
        hint = "Every rank must make the same call, with the same dtype, even if its list is empty."
        results = _results(function, lists, hint)
        right = np.concatenate(lists).mean()
        require(
            _are_close(results, right),
            f"For {lists} the mean is {right:g}, and the ranks return {_listed(results)}. "
            "Does each value count equally, however long its list is?",
        )


@exercise
def ring_shift(function):
    for ranks in range(2, 6):
        values = [10.0 * rank + 1 for rank in range(ranks)]
        results = _results(function, values, "Some rank has to break the circle by going first.")
        require(
            _are_close(results, np.roll(values, 1)),
            f"Given {values}, the ranks return {_listed(results)}. "
            "Each should return the value of the rank before it.",
        )


def _right_mean(comm, values):
    total, count = comm.all_reduce(np.array([np.sum(values), len(values)], float))
    return total / count


def _own_mean(comm, values):
    return np.sum(values) / max(len(values), 1)


def _mean_of_means(comm, values):
    total, count = comm.all_reduce(np.array([_own_mean(comm, values), len(values) > 0], float))
    return total / count


def _absent_if_empty(comm, values):
    return _right_mean(comm, values) if len(values) else 0.0


def _passes(test, candidate):
    try:
        ms.spmd(test, 4, candidate)
    except (AssertionError, ms.DeadlockError, ms.MismatchError):
        return False
    return True


@exercise
def catches_the_bugs(test):
    require(callable(test), "The answer is a function of `comm` and `candidate`.")
    require(_passes(test, _right_mean), "Your test fails for a function that is right.")
    bugs = {
        _own_mean: "never communicates. Do your ranks have different values?",
        _mean_of_means: "takes a mean of means. For which lists is that the mean?",
        _absent_if_empty: "skips the all-reduce on a rank with no values.",
    }
    for candidate, bug in bugs.items():
        require(not _passes(test, candidate), f"Your test passes for a function that {bug}")
