import io
import sys
import threading

import numpy as np
import pytest

from jaxdiscrim._execution import progress
from jaxdiscrim._execution.compilation import jit


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.has_message = is_terminal, threading.Event()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        if "Compiling" in text:
            self.has_message.set()
        return super().write(text)


def capture_compilation(monkeypatch, *, is_terminal, timeout):
    """Compile a kernel whose trace lasts until a message appears, or for `timeout` seconds."""
    stream = Stream(is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    jit(lambda x: (stream.has_message.wait(timeout), x))(np.ones(2))
    return stream.getvalue()


def test_a_long_compilation_shows_progress_on_a_terminal_only(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    output = capture_compilation(monkeypatch, is_terminal=True, timeout=60)
    assert "Compiling: " in output and output.endswith(" \r")
    assert capture_compilation(monkeypatch, is_terminal=False, timeout=0.3) == ""


def test_a_short_compilation_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 1e6)
    assert capture_compilation(monkeypatch, is_terminal=True, timeout=0.1) == ""


def test_consecutive_compilations_count_as_one_wait(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 100)
    now = progress.time.monotonic()
    monkeypatch.setattr(progress, "_latest_wait", progress._Wait(now - 100, end_time=now + 60))
    assert "Compiling: 1" in capture_compilation(monkeypatch, is_terminal=True, timeout=60)


def test_an_interrupt_stops_the_progress_thread():
    thread_count = threading.active_count()
    with pytest.raises(KeyboardInterrupt), progress.show_compilation_progress():
        raise KeyboardInterrupt
    assert threading.active_count() <= thread_count and not progress._latest_wait.lock.locked()
