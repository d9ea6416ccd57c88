"""Jobs and plans in words: what a step rests on."""

from meshsim.compute.dtypes import BITS, rate_of
from meshsim.models.attention_blocks import LinearAttention
from meshsim.models.parallelism import AXES, Parallelism
from meshsim.models.software import Software, overlapped
from meshsim.models.transformer import distinct_layers, expert_blocks
from meshsim.training import rules
from meshsim.training.job import Job

# The software whose published steps each device was fitted to.
_CHECKED = {
    "a100": ("megatron-2021",),
    "h100": ("megatron-core", "torchtitan", "nanotron"),
    **dict.fromkeys(("b200", "gb200"), ("megatron-core",)),
}
SPENT_ON = {"compute": "compute", "bubble": "the bubble"} | {
    axis: f"{axis} communication" for axis in AXES
}


def job_title(job: Job) -> str:
    narrow = f" in {job.dtype}" if BITS[job.dtype] < 16 else ""
    return (
        f"{job.model.name} ({job.model.parameters / 1e9:.4g}B parameters) on {job.topology.name}, "
        f"with {job.batch:,} sequences of {job.seq:,} tokens{narrow}"
    )


def software(job: Job) -> str:
    used = job.software
    hidden = ", ".join(overlapped(job.software))
    attention = "flash" if used.flash_attention else "unfused"
    overlap = f"overlap on {hidden}" if hidden else "no overlap"
    return f"{used.name}: {attention} attention, {used.gradient_dtype} gradients, {overlap}"


def basis(job: Job, plan: Parallelism) -> str:
    device = job.device
    model = job.model
    phrases = [job.allocation.basis]
    if BITS[rate := rate_of(job.dtype, device).dtype] > BITS[job.dtype]:
        phrases.append(f"no {job.dtype} rate, so priced at {rate}")
    lists = {
        "not validated:": _doubts(job, plan),
        "left out of the model:": model.left_out,
        f"{job.software.name} does not run": [what for _, what in rules.refusals(job, plan)],
    }
    phrases += [
        f"{title} {', '.join(dict.fromkeys(each))}" for title, each in lists.items() if each
    ]
    return "; ".join(phrases)


def _doubts(job: Job, plan: Parallelism) -> list[str]:
    device = job.device
    used = job.software
    checked = _CHECKED.get(device.name, ()) if device.constants else ()
    usual = Software.named(used.name) if used.name in checked else used
    attention = "flash" if used.flash_attention else "unfused"
    is_linear = any(
        isinstance(layer.attention, LinearAttention) for layer in distinct_layers(job.model)
    )
    doubts = {
        f"compute on {device.name}": not checked,
        f"{used.name} on {device.name}": checked and used.name not in checked,
        f"{attention} attention on {device.name}": used.flash_attention != usual.flash_attention,
        f"overlap on {device.name}": used.overlap and not usual.overlap,
        f"experts under {used.name}": expert_blocks(job.model) and used.name != "megatron-core",
        "imbalance": job.imbalance > 1 and plan.ep > 1,
        "linear attention": is_linear,
        f"the {plan.schedule} schedule": plan.pp > 1 and plan.schedule != "1f1b",
        "context parallelism above 2": plan.cp > 2,
        "ZeRO 2": plan.zero == 2 and plan.dp * plan.cp > 1,
    }
    return [doubt for doubt, applies in doubts.items() if applies]
