"""Checkpoints with random weights, so that a model can be timed from its config alone."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tercel import _native


@contextlib.contextmanager
def beside(config: Path) -> Iterator[Path]:
    """A temporary folder with the same settings, and weights in the file layout that they ask for."""
    _native.check_decoder_config(config.parent)
    with tempfile.TemporaryDirectory(prefix="tercel-") as name:
        for settings in config.parent.glob("*config.json"):
            shutil.copyfile(settings, Path(name, settings.name))
        _native.write_random_weights(Path(name), 0)
        yield Path(name)
