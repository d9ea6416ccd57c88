"""What each NCCL kernel did. Its own name does not tell, but the operators around its launch do."""

import bisect
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meshsim.errors import FormatError
from meshsim.formats.kineto.events import GpuEvent, HostCall, Recording
from meshsim.units import MAX_SIZE

UNKNOWN = "unknown collective"

# By how PyTorch's names begin, once their underscores are gone. The first to match counts.
_NAMES = {
    "allreducebarrier": "barrier",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "barrier")},
    **{name: name for name in ("send", "recv")},
}
# By ATen's names of dtypes, and by the C++ names that older files have.
_WIDTHS = {
    1: ("byte", "char", "bool", "signed char", "unsigned char", "float8", "float4"),
    2: ("half", "bfloat16", "short", "short int", "uint16"),
    4: ("float", "int", "uint32"),
    8: ("double", "long", "long int", "uint64", "complexfloat", "complex<float>"),
    16: ("complexdouble", "complex<double>"),
}
_WIDTH_OF = {name: width for width, names in _WIDTHS.items() for name in names}


class RankGroup(NamedTuple):
    ranks: tuple[int, ...]
    name: str = ""  # PyTorch's, which is the same on all its ranks
    label: str = ""
    is_assumed: bool = False


class Collective(NamedTuple):
    name: str
    nbytes: int | None  # as nccl-tests counts them
    group: RankGroup | None  # None if it cannot be paired with other ranks' kernels
    peer: int | None = None  # of a send or a receive


class HostOperators:
    """The host's operators of some names, to look up by a call that they made."""

    def __init__(self, recording: Recording, prefix: str) -> None:
        self._by_thread: dict[int | str, list[HostCall]] = defaultdict(list)
        for operator in sorted(recording.operators, key=lambda each: each.start):
            if operator.name.startswith(prefix):
                self._by_thread[operator.thread].append(operator)

    def around(self, call: HostCall) -> HostCall | None:
        operators = self._by_thread[call.thread]
        place = bisect.bisect_right(operators, call.start, key=lambda each: each.start)
        # A batch of collectives has one operator for each, inside one for them all.
        earlier = reversed(operators[max(0, place - 64) : place])
        return next((each for each in earlier if call.start <= each.end), None)


class Collectives:
    """One rank's. `of` has each NCCL kernel, and `operators` what was run to launch them."""

    def __init__(
        self,
        recording: Recording,
        launches: Mapping[int | None, HostCall],
        rank: int,
        world_size: int,
    ) -> None:
        self._recording = recording
        self._rank = rank
        self._world_size = world_size
        self._group_sizes: dict[str, int] = {}  # by stream, where only shapes tell them
        self._groups: dict[tuple[int, ...], tuple[int, ...]] = {}
        layers = [HostOperators(recording, p) for p in ("nccl:", "record_param_comms", "c10d::")]
        around: dict[GpuEvent, list[HostCall | None]] = {}
        for kernel in recording.gpu_events:
            if kernel.is_collective and (launch := launches.get(kernel.correlation)):
                around[kernel] = [operators.around(launch) for operators in layers]
                self._note_group_size(kernel, around[kernel][2])
        self.operators = {
            kernel: outer
            for kernel, (named, params, _) in around.items()
            if (outer := params or named)
        }
        kernels_of = Counter(map(id, self.operators.values()))
        self.of = {
            k: Collective(UNKNOWN, None, None) for k in recording.gpu_events if k.is_collective
        }
        for kernel, (named, params, _) in around.items():
            args = ((params and params.args) or {}) | (kernel.args or {})
            try:
                found = self._described(kernel, args, named)
            except (TypeError, ValueError, AttributeError, IndexError) as error:
                raise FormatError(
                    f"{recording.path}: the arguments of {kernel.name} make no sense ({error})."
                ) from None
            # One call may take several kernels, which then share its bytes.
            share = kernels_of.get(id(params or named), 1)
            self.of[kernel] = found._replace(nbytes=found.nbytes and found.nbytes // share)

    def _described(
        self, kernel: GpuEvent, args: dict[str, Any], named: HostCall | None
    ) -> Collective:
        spelling = args.get("Collective name") or (named.name if named else "")
        letters = re.sub("[^a-z]", "", spelling.lower()).removeprefix("nccl")
        name = next((name for start, name in _NAMES.items() if letters.startswith(start)), UNKNOWN)
        group = self._group(kernel, args)
        nbytes = _nbytes(name, len(group.ranks), args, (named and named.args) or {})
        if name in ("send", "recv"):
            peer = self._peer(args.get("Dst Rank" if name == "send" else "Src Rank"), group)
            return Collective(name, nbytes, None if peer is None else group, peer)
        # A batch of sends and receives involves only some ranks of its group.
        is_batch = letters == "coalesced"
        return Collective(name, nbytes, None if is_batch or len(group.ranks) == 1 else group)

    def _peer(self, place: object, group: RankGroup) -> int | None:
        if isinstance(place, int) and not group.is_assumed and 0 <= place < len(group.ranks):
            return group.ranks[place] if group.ranks[place] != self._rank else None
        return sum(group.ranks) - self._rank if len(group.ranks) == 2 else None

    def _note_group_size(self, kernel: GpuEvent, operator: HostCall | None) -> None:
        """The whole of an all-gather or a reduce-scatter is so many shards."""
        if operator and re.match("c10d::_(allgather|reduce_scatter)_base", operator.name):
            sizes = sorted(_elements((operator.args or {}).get("Input Dims"))[:2])
            if len(sizes) == 2 and sizes[0] and sizes[1] % sizes[0] == 0:
                self._group_sizes[kernel.stream] = sizes[1] // sizes[0]

    def _group(self, kernel: GpuEvent, args: dict[str, Any]) -> RankGroup:
        name = str(args.get("Process Group Name", ""))
        label = str(args.get("Process Group Description", ""))
        size = args.get("Group size") or self._group_sizes.get(kernel.stream, self._world_size)
        if not 1 <= size <= self._world_size:
            raise ValueError(f"a group of {size} ranks, in a job of {self._world_size}")
        ranks = self._members(name, size, args)
        is_assumed = ranks is None
        if ranks is None:
            first = min(self._rank // size * size, self._world_size - size)
            ranks = range(first, first + size)
            is_assumed = size < self._world_size or not ("Group size" in args or size <= 2)
        members = self._groups.setdefault(listed := tuple(ranks), listed)
        return RankGroup(
            members, name, "" if label in ("default_pg", "undefined") else label, is_assumed
        )

    def _members(self, name: str, size: int, args: dict[str, Any]) -> Sequence[int] | None:
        """A long list of ranks is cut short in the file, so there are three places to look."""
        first = args.get("Global rank start", 0)
        stride = args.get("Global rank stride", 0)
        for ranks in (
            self._recording.groups.get(name, []),
            list(map(int, re.findall(r"\d+", str(args.get("Process Group Ranks", ""))))),
            range(first, first + size * stride, stride) if stride > 0 else [],
        ):
            if len(set(ranks)) == len(ranks) == size and self._rank in ranks:
                if not 0 <= min(ranks) <= max(ranks) < self._world_size:
                    raise ValueError(f"rank {max(ranks)}, in a job of {self._world_size}")
                return ranks
        return None


def _elements(shapes: object) -> list[int]:
    """Of each of an operator's inputs, or nothing if they are not all plain tensors."""
    if not isinstance(shapes, list) or not all(
        isinstance(shape, list) and all(type(n) is int for n in shape) for shape in shapes
    ):
        return []
    return [math.prod(shape) for shape in shapes]


def _nbytes(name: str, ranks: int, args: dict[str, Any], named: dict[str, Any]) -> int | None:
    if name == "barrier":
        return 0
    if "In msg nelems" in args:
        given = args["In msg nelems"]
        dtype = args.get("dtype", "")
        elements = max(given, args.get("Out msg nelems", 0))
    elif sizes := _elements(named.get("Input Dims")):
        given = sum(sizes)
        dtype = named.get("Input type", [""])[0]
        elements = given
    else:
        return None
    if name in ("all_gather", "gather"):
        elements = max(elements, given * ranks)
    width = _WIDTH_OF.get(dtype.lower().removeprefix("c10::").partition("_")[0])
    if type(elements) is not int or not 0 <= elements * (width or 1) <= MAX_SIZE:
        raise ValueError(f"{elements!r} elements")
    return None if width is None or name == UNKNOWN else elements * width
