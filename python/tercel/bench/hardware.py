"""The limits that the hardware sets."""

import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tercel import _native


def memory_bandwidth(device: _native.DeviceInfo, threads: int | None) -> float:
    """Bytes a second: as rated for a GPU, or 0 if that is unknown. For the host, as these threads read."""
    if not device.shares_host_memory:
        return device.bandwidth
    threads = threads or _native.available_processors()
    data = np.ones(2**27, np.float32)  # larger than any cache
    parts = np.array_split(data, threads)
    with ThreadPoolExecutor(threads) as pool:
        return data.nbytes / min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=5))
