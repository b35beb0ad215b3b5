"""The process of a server: it never waits for its standard error, nor for its threads when it ends."""

import atexit
import contextlib
import io
import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import TextIO

from tercel.cli.terminal import note
from tercel.errors import Error

MAX_QUEUED_LINES = 10_000
_FLUSH_SECONDS = 1


class QueuedWriter(io.TextIOBase):
    """A text stream whose writes never block: a thread passes them on, and those that do not fit are counted.

    It stands in for the stream itself, and is not a logging handler, so that warnings, tracebacks and
    libraries' messages cannot block either.
    """

    encoding = "utf-8"

    def __init__(self, stream: TextIO, capacity: int = MAX_QUEUED_LINES) -> None:
        self._stream = stream  # only its descriptor is written, because a blocked write would hold its lock
        self._queue: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._capacity = capacity
        self._dropped = 0
        threading.Thread(target=self._pass_on, name="stderr", daemon=True).start()

    def fileno(self) -> int:
        return self._stream.fileno()

    def isatty(self) -> bool:
        return self._stream.isatty()

    def write(self, text: str) -> int:
        if self._queue.qsize() < self._capacity:
            self._queue.put(text)
        else:
            self._dropped += text.count("\n")
        return len(text)

    def drain(self, seconds: float) -> None:
        """Waits until all that is queued has been written, but no longer than this."""
        self._queue.put(done := threading.Event())
        done.wait(seconds)

    def _pass_on(self) -> None:
        failed = reported = 0
        while True:
            item = self._queue.get()
            if isinstance(item, str) and not self._send(item):
                failed += item.count("\n")
            lost = self._dropped + failed - reported
            if lost and self._queue.empty() and self._send(f"Standard error did not take {lost} lines\n"):
                reported += lost
            if isinstance(item, threading.Event):
                item.set()

    def _send(self, text: str) -> bool:
        data = text.encode(self._stream.encoding, "backslashreplace")
        try:
            while data:
                data = data[os.write(self.fileno(), data) :]
        except OSError:  # a full disk or a closed pipe
            return False
        return True


@contextlib.contextmanager
def service_process() -> Iterator[None]:
    """Ends the process on leaving. Python's own exit would wait for every thread pool to finish its work."""
    sys.stderr = log = QueuedWriter(sys.stderr)
    status = 1
    try:
        yield
        status = 0
    except KeyboardInterrupt:
        status = 0
    except SystemExit as request:  # from the handler of a signal
        status = request.code if isinstance(request.code, int) else 1
    except (Error, OSError) as error:
        note(f"tercel: {error}")
    except Exception:
        traceback.print_exc()
    finally:
        try:
            atexit._run_exitfuncs()  # they remove temporary folders, and restore the terminal
            log.drain(_FLUSH_SECONDS)
        finally:
            os._exit(status)
