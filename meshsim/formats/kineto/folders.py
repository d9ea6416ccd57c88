"""Finding the files of one run."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from meshsim.errors import FormatError
from meshsim.formats.kineto.events import Recording, read_recording
from meshsim.formats.kineto.matching import RankProfile
from meshsim_kernels.garbage import collector_paused

PathLike = str | os.PathLike[str]


class ProfiledJob(NamedTuple):
    ranks: list[RankProfile]
    world_size: int
    skipped: list[str]  # the folder's other JSON files


@collector_paused()
def read_job(source: PathLike | Iterable[PathLike], step: int | None) -> ProfiledJob:
    is_folder = isinstance(source, str | os.PathLike) and Path(source).is_dir()
    paths = _paths(source)
    by_rank: dict[int, RankProfile] = {}
    sizes: dict[int, Path] = {}
    skipped = []
    for path in paths:
        if recording := read_recording(path):
            rank = recording.rank or 0
            size = _world_size(recording)
            sizes.setdefault(size, path)
            if len(sizes) > 1:
                jobs = " and ".join(f"{file} is of a job of {n:,}" for n, file in sizes.items())
                raise FormatError(f"the files are of different runs: {jobs}.")
            if rank in by_rank:
                raise FormatError(
                    f"{by_rank[rank].path} and {path} are both of rank {rank}, so they are of "
                    "different runs, or of different cycles of one. Keep one file for each rank."
                )
            by_rank[rank] = RankProfile(recording, rank, size, step)
        elif is_folder:
            skipped.append(path.name)
        else:
            raise FormatError(f'{path} is not a profile: it has no "traceEvents".')
    if not by_rank:
        raise FormatError(f"{source} has no profile, which is a .json or .json.gz of traceEvents.")
    first, *others = ranks = [by_rank[rank] for rank in sorted(by_rank)]
    for each in others:
        if step is None and each.steps != first.steps:
            raise FormatError(
                f"{first.path} has the steps {first.steps} and {each.path} has {each.steps}. They "
                "are of different runs, or events are missing. Choose a step that all have."
            )
    return ProfiledJob(ranks, next(iter(sizes)), skipped)


def _paths(source: PathLike | Iterable[PathLike]) -> list[Path]:
    if not isinstance(source, str | os.PathLike | list | tuple):
        raise FormatError(f"a profile is a file, a folder or a list of files, not {source!r:.200}.")
    if not isinstance(source, str | os.PathLike):
        return list(map(Path, source))
    if not (folder := Path(source)).is_dir():
        return [folder]
    files = (path for path in folder.iterdir() if path.name.lower().endswith((".json", ".json.gz")))
    return sorted(path for path in files if not path.name.startswith("."))


def _world_size(recording: Recording) -> int:
    rank = recording.rank or 0
    size = recording.world_size or rank + 1
    if rank >= size:
        raise FormatError(f"{recording.path} is of rank {rank}, in a job of only {size}.")
    return size
