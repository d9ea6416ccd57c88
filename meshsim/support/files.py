"""Reading and writing text files, with errors that name the file."""

import contextlib
import gzip
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from meshsim.errors import FormatError, MeshsimError

Saved = TypeVar("Saved")

_GZIP = b"\x1f\x8b"


def _require_within(path: str | os.PathLike[str], limit: int) -> None:
    if (size := os.path.getsize(path)) > limit:
        raise FormatError(f"{path} is {size:,} bytes, and the limit is {limit:,}.")


def read_text(path: str | os.PathLike[str], limit: int, errors: str = "strict") -> str:
    """A UTF-8 file's text, if it is at most `limit` bytes."""
    try:
        _require_within(path, limit)
        return Path(path).read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_unpacked(path: str | os.PathLike[str], limit: int) -> bytes:
    """A plain or gzipped file's contents, if they are at most `limit` bytes."""
    try:
        _require_within(path, limit)
        data = Path(path).read_bytes()
        if not data.startswith(_GZIP):
            return data
        with gzip.open(path) as file:
            data = file.read(limit + 1)
    except EOFError:
        raise FormatError(f"{path} is cut short: the gzip stops before its end.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"{path} is a damaged gzip ({error}).") from None
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise FormatError(f"{path} unpacks past the limit of {limit:,} bytes.")
    return data


def read_json(path: str | os.PathLike[str], limit: int) -> Any:
    try:
        return json.loads(read_text(path, limit))
    except json.JSONDecodeError as error:
        raise FormatError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    except FormatError:
        raise
    except ValueError:
        raise FormatError(f"{path} has a number with too many digits to be read.") from None
    except RecursionError:
        raise FormatError(f"{path} nests too deeply to be read.") from None


def read_document(
    path: str | os.PathLike[str],
    format_name: str,
    newest_version: int,
    limit: int,
    parse: Callable[[dict[str, Any]], Saved],
) -> Saved:
    """Parse a JSON file of the format "meshsim-<thing>", at a version from 1 to the newest."""
    document = read_json(path, limit)
    if not isinstance(document, dict) or document.get("format") != format_name:
        thing = format_name.removeprefix("meshsim-")
        raise FormatError(f'{path} is not a saved {thing}: it lacks "format": "{format_name}".')
    version = document.get("version")
    if type(version) is not int or not 1 <= version <= newest_version:
        raise FormatError(
            f"{path} has format version {version!r}, and this meshsim reads up to "
            f"version {newest_version}. If the file is newer, upgrade meshsim."
        )
    try:
        return parse(document)
    except KeyError as error:
        raise FormatError(f"{path}: an entry lacks {error}.") from None
    except (MeshsimError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{path}: {error}") from None


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write in place of `path`. If the block fails, an old file is left whole.

    A pipe or a device has nothing to lose and must not be replaced, so that is written directly.
    """
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix[:16]}")
    try:
        draft.touch()
        if target.exists():
            target.open("ab").close()  # renaming would not ask whether it may be written
            shutil.copymode(target, draft)
        yield draft
        with draft.open("ab") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the draft's name
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
