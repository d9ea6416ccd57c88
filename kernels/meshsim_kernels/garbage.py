"""Python's collector of cycles, which costs more than the work when many objects are made."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For code that makes many objects and few cycles. It can also decorate a function."""
    if not gc.isenabled():  # whoever paused it, perhaps on another thread, will start it again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
