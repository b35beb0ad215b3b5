"""Writing to the terminal. What a model or a file says stays text: it cannot send control sequences."""

import atexit
import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_VISIBLE = {code: "\ufffd" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}


def write(text: str) -> None:
    """Part of a result, at once. A pipe or a file gets it exactly, in UTF-8."""
    sys.stdout.buffer.write((text.translate(_VISIBLE) if sys.stdout.isatty() else text).encode())
    sys.stdout.buffer.flush()


def note(text: str) -> None:
    """One line that is not part of the result."""
    sys.stderr.write(text.translate(_VISIBLE).replace("\n", " ") + "\n")  # whole, among other threads' lines


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that shows a share as a bar, from its first call on, if there is a terminal."""
    console = Console(stderr=True)
    columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=1)

    def show(share: float) -> None:
        bar.update(task, completed=share)
        if console.is_terminal:
            bar.start()

    @atexit.register  # a daemon thread never leaves the block, and the bar hides the cursor
    def stop() -> None:
        if bar.live.is_started:
            bar.stop()

    try:
        yield show
    finally:
        atexit.unregister(stop)
        stop()
