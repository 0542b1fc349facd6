"""The progress bar of long work."""

__lazy_modules__ = ["tqdm.auto"]

import sys
import threading
import time
from typing import Any, Self

from tqdm.auto import tqdm

# Seconds of work after which `progress=None` shows a bar.
PATIENCE = 2.0


class Progress:
    """A bar from 0 to 1. `show=None` shows it only for long work in a terminal or a notebook."""

    def __init__(self, show: bool | None, label: str) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._wanted = watched if show is None else show
        self._due = time.monotonic() + (PATIENCE if show is None else 0.0)
        self._label = label
        self._keep = bool(show)
        self._bar: Any = None
        self._lock = threading.Lock()

    def update(self, fraction: float, note: str = "") -> None:
        """Any thread may call this."""
        if not self._wanted or time.monotonic() < self._due:
            return
        with self._lock:
            if self._bar is None:
                if fraction >= 1 and not self._keep:  # The time went on compiling.
                    return
                layout = "{l_bar}{bar}| {elapsed}{postfix}"
                self._bar = tqdm(total=100, desc=self._label, leave=self._keep, bar_format=layout, miniters=0)
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(max(0, int(100 * fraction) - self._bar.n))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: Any, *details: Any) -> None:
        if error is None and (self._bar is not None or self._keep):
            self.update(1.0)
        if self._bar is not None:
            self._bar.close()
