"""Lesson 12: a torch script."""

import torch
from torch.distributed.fsdp import fully_shard

import meshsim as ms
from checks import WrongAnswerError, exercise, require, require_close
from meshsim.interop.torch import spawn


def _step_without_resharding(rank, world_size):
    width = 16384
    layers = [torch.nn.Linear(width, width, bias=False, device="cuda") for _ in range(4)]
    model = torch.nn.Sequential(*layers)
    for module in [*layers, model]:
        fully_shard(module, reshard_after_forward=False)
    model(torch.ones(8, width, device="cuda")).sum().backward()


@exercise
def traffic_without_resharding(answer):
    mesh = ms.Mesh({"dp": 64}, ms.hardware("dgx-h100", nodes=8))
    with ms.trace() as trace:
        spawn(_step_without_resharding, mesh, shapes_only=True)
    hint = "Of FSDP's three collectives for each layer, which are still needed?"
    require_close(answer, trace.bytes_moved / 64, hint)


def _gradients(rank, world_size, average):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    inputs = torch.randn(12, 5).chunk(world_size)[rank]
    model(inputs).square().mean().backward()
    average(model)
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@exercise
def gradients_of_one_device(average):
    require(callable(average), "The answer is a function of the model.")
    [right] = spawn(_gradients, 1, lambda model: None)
    try:
        with ms.trace() as trace:
            results = spawn(_gradients, 3, average)
    except (ms.DeadlockError, ms.MismatchError) as error:
        raise WrongAnswerError(str(error)) from None
    for rank, gradients in enumerate(results):
        require(
            torch.allclose(gradients, right, atol=1e-6),
            f"On rank {rank} of 3, the gradients are not those of one device: their norm is "
            f"{gradients.norm() / right.norm():.2f} times as large. An all-reduce adds, in place.",
        )
    calls = len(trace.events)
    require(calls == 1, f"The values are right, but took {calls} collectives. Use one bucket.")
