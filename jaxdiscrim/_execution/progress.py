"""Progress bars, which appear after a delay and only in a terminal or a notebook."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.5
_MAX_GAP_SECONDS = 0.25  # Compilations that follow each other this closely are one wait.


@dataclasses.dataclass
class _Wait:
    start_time: float = 0.0
    end_time: float = -math.inf
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


_latest_wait = _Wait()


def create_progress_bar(**options: Any) -> Any:
    """Create a `tqdm` bar with these options, which is erased when it closes."""
    from tqdm.auto import tqdm  # Deferred to keep `import jaxdiscrim` fast.

    # `disable=None` is silent unless the output is a terminal or a notebook.
    return tqdm(**{"delay": _DELAY_SECONDS} | options, disable=None, leave=False)


@contextlib.contextmanager
def show_compilation_progress() -> Iterator[None]:
    """Show the elapsed time while the body compiles. XLA does not report how much remains."""
    wait = _latest_wait
    if not wait.lock.acquire(blocking=False):  # Another compilation has the bar.
        yield
        return
    is_finished = threading.Event()
    try:
        if (now := time.monotonic()) - wait.end_time > _MAX_GAP_SECONDS:
            wait.start_time = now
        thread = threading.Thread(
            target=_show_elapsed_time, args=(wait.start_time, is_finished), daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            is_finished.set()
            thread.join()
    finally:
        is_finished.set()
        wait.end_time = time.monotonic()
        wait.lock.release()


def _show_elapsed_time(start_time: float, is_finished: threading.Event) -> None:
    def format_message() -> str:
        return f"Compiling: {time.monotonic() - start_time:.0f} s"

    if is_finished.wait(max(start_time + _DELAY_SECONDS - time.monotonic(), 0)):
        return
    with create_progress_bar(desc=format_message(), bar_format="{desc}", delay=0) as progress_bar:
        while not is_finished.wait(_REFRESH_SECONDS):
            progress_bar.set_description_str(format_message())
