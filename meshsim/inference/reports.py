"""What a prediction of serving rests on, in words."""

from meshsim.compute.dtypes import BITS, rate_of
from meshsim.inference.steady import ClosedLoop
from meshsim.models.parallelism import Parallelism, expert_tp_of
from meshsim.models.software import ENGINES

_CHECKED = ("h100", "b200")  # the devices of the published runs that the engines were fitted to
_FOR_TRAINING = (
    *("microbatch", "interleave", "zero", "recompute", "sequence_parallel"),
    *("overlap", "flash_attention", "schedule", "replicas"),
)


def basis(loop: ClosedLoop, asked: Parallelism) -> str:
    service = loop.pool.service
    plan = loop.pool.plan
    device = service.allocation.device
    software = service.software
    doubts = {
        f"serving on {device.name}": not (device.constants and device.name in _CHECKED),
        f"the software {software.name}": software not in ENGINES,
        "pipelines": plan.pp > 1,
        "experts spread over replicas": plan.ep * expert_tp_of(plan) > plan.tp,
        "separate prefill": loop.separate,
        "ttft above 4 requests to a replica": loop.concurrency > 4 * plan.dp,
    }
    lists = {
        "not validated:": [doubt for doubt, applies in doubts.items() if applies],
        "left out of the model:": service.model.left_out,
        "for training, and ignored:": [
            name for name in _FOR_TRAINING if vars(asked)[name] != vars(Parallelism())[name]
        ],
    }
    phrases = [service.allocation.basis]
    if BITS[service.dtype] < 16 and rate_of(service.dtype, device).dtype != service.dtype:
        phrases.append(f"no {service.dtype} rate, so only the weights are narrow")
    return "; ".join(phrases + [f"{title} {', '.join(x)}" for title, x in lists.items() if x])
