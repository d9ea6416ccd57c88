"""What a profile left open and what was assumed, in sentences."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from meshsim.errors import counted, listing, name_ranks
from meshsim.formats.kineto.dependencies import PROMPT
from meshsim.formats.kineto.matching import MatchedTransfer, RankProfile
from meshsim.formats.kineto.workloads import gap_before
from meshsim.units import format_time

KERNELS_KEEP_TIME = "Kernels, copies and the host keep their measured time, whatever the hardware."

_COMMUNICATES = re.compile(
    "deep_ep|dpsk::ep|nvshmem|rocshmem|cross_device|all_?reduce|all_?gather|reduce_?scatter"
    "|all_?to_?all|userbuffers|multimem",
    re.IGNORECASE,
)
_MOST_NAMED = 6


def about_the_files(
    ranks: Sequence[RankProfile], transfers: list[MatchedTransfer]
) -> Iterator[str]:
    """What holds of the measured times too."""
    events = [node.event for each in ranks for node in each.nodes if node.event]
    kernels = Counter(event.name for event in events if not event.is_collective)
    if suspects := Counter({k: n for k, n in kernels.items() if _COMMUNICATES.search(k)}):
        yield f"These kernels may communicate, but count as compute: {listing(suspects)}."
    if unknown := sum((each.unknown for each in ranks), Counter[str]()):
        yield f"Events of these unknown categories are left out: {listing(unknown)}."
    for each in ranks:
        devices = {node.event.stream.partition(",")[0] for node in each.nodes if node.event}
        if len(devices) > 1:
            yield f"Rank {each.rank} used {len(devices)} GPUs, which are taken as one."
    assumed = Counter(t.group.ranks for t in transfers if t.group and t.group.is_assumed)
    for members, count in assumed.most_common(_MOST_NAMED):
        yield (
            f"The files do not record the group of {counted(count, 'collective')}. "
            f"It is taken to be {name_ranks(members)}."
        )


def about_the_replay(
    ranks: Sequence[RankProfile], transfers: list[MatchedTransfer], world_size: int
) -> Iterator[str]:
    if len(ranks) < world_size:
        yield (
            f"The profile has {name_ranks(each.rank for each in ranks)} of {world_size:,}, and the "
            "others are taken to do the same."
        )
    if partial := [each for each in transfers if not each.is_whole and world_size > 1]:
        yield (
            f"Waiting for ranks that are absent cannot be taken out of {len(partial):,} of "
            f"{counted(len(transfers), 'collective')}, so the measured transfer is an upper bound."
        )
    kept = [each for each in transfers if each.nbytes is None or not each.group]
    if kept:
        time = format_time(sum(each.duration for each in kept) / 1e6)
        yield (
            f"{counted(len(kept), 'collective')} of unknown size or peers, {time} in all, "
            f"will keep the measured time: {listing(Counter(each.name for each in kept))}."
        )
    if waits := sum(each.inferred_waits for each in ranks):
        yield (
            f"The targets of {counted(waits, 'wait')} between streams are inferred. "
            "The profiler records them with enable_cuda_sync_events."
        )
    gaps = [gap_before(n, each) for each in ranks for n in each.nodes if n.event and n.after]
    if stalls := [gap for gap in gaps if gap > PROMPT]:
        yield (
            f"No wait explains {counted(len(stalls), 'stall')} of the GPU's streams, "
            f"{format_time(sum(stalls) / 1e6)} in all. Each keeps its length, since it may "
            "be work that the profiler missed."
        )
