"""SyncBatchNorm's five operators, which torch has only for GPUs. Channels are dimension 1."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from meshsim.interop.torch.internals import dispatch


def _others(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _along_channels(values: Tensor | None, x: Tensor, default: float = 0.0) -> Tensor | float:
    return default if values is None else values.view(-1, *[1] * (x.ndim - 2))


def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.float() if x.itemsize < 4 else x
    return wide.mean(_others(x)), (wide.var(_others(x), correction=0) + eps).rsqrt()


def _joint_statistics(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Of all ranks' elements, from a row for each rank."""
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(new.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalised(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    unit = (x - _along_channels(mean, x)) * _along_channels(invstd, x)
    return (unit * _along_channels(weight, x, 1) + _along_channels(bias, x)).to(x.dtype)


def _gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    total = grad.sum(_others(x), dtype=mean.dtype)
    moment = (grad * (x - _along_channels(mean, x))).sum(_others(x))
    dtype = (mean if weight is None else weight).dtype
    return total, moment, (moment * invstd).to(dtype), total.to(dtype, copy=True)


def _gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    moment: Tensor,
    counts: Tensor,
) -> Tensor:
    shift, slope = (_along_channels(each / counts.sum(), x) for each in (total, moment * invstd**2))
    centred = grad - shift - (x - _along_channels(mean, x)) * slope
    return (centred * _along_channels(invstd, x) * _along_channels(weight, x, 1)).to(x.dtype)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    names = "stats gather_stats_with_counts elemt backward_reduce backward_elemt".split()
    functions = _statistics, _joint_statistics, _normalised, _gradient_sums, _gradient
    kernels = {f"batch_norm_{name}": each for name, each in zip(names, functions, strict=True)}
    with dispatch.kernels_replaced("CPU", kernels), dispatch.kernels_replaced("Meta", kernels):  # type: ignore[arg-type]
        yield
