"""`tercel info`."""

import tercel
from tercel import _native
from tercel.cli.terminal import write


def info() -> None:
    """Show the devices found, and why any is unavailable."""
    write(f"Tercel {tercel.__version__}\n")
    for name in ("cpu", "cuda", "rocm"):
        try:
            backend = _native.open_backend(name)
            write(f"{name:5} {backend.info.description}, {backend.free_memory / 2**30:.1f} GiB free\n")
        except tercel.Error as error:
            write(f"{name:5} unavailable: {error}\n")
    write(f"auto  chooses {_native.open_backend('auto').info.backend}\n")
