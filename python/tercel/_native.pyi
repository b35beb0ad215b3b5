import enum
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

class DeviceInfo:
    backend: str
    description: str
    is_host: bool
    bandwidth: float

class Backend:
    info: DeviceInfo
    free_memory: int

def open_backend(name: str, /) -> Backend: ...
def available_processors() -> int: ...
def check_decoder_config(folder: Path, /) -> int: ...
def write_random_weights(folder: Path, seed: int, /) -> None: ...

class Array:
    shape: list[int]
    dtype: str
    device: str
    def __init__(self, source: object, /) -> None: ...
    def select(self, axis: int, index: int, /) -> Array: ...
    def capsule(self) -> object: ...

class Int4Matrix:
    inputs: int
    outputs: int
    @staticmethod
    def from_gptq(arrays: dict[str, Array], version: int, /) -> Int4Matrix: ...
    @staticmethod
    def from_awq(arrays: dict[str, Array], /) -> Int4Matrix: ...
    def dequantize(self) -> NDArray[np.float32]: ...

class QuantizerOptions:
    group_size: int | None
    symmetric: bool
    quantizes_head: bool
    calibration: list[list[int]]
    threads: int
    on_progress: Callable[[float], None]

def write_gptq_weights(source: Path, file: Path, options: QuantizerOptions, /) -> int: ...

class Weight: ...

OWN_STREAM: int

class Kernels:
    names: list[str]
    def __init__(self, device: str, /) -> None: ...
    def attention(self, stream: int, kernel: str, arguments: dict[str, int | float | Array], /) -> None: ...
    def pack(self, matrix: Int4Matrix, dtype: str, /) -> Weight: ...
    def linear(self, stream: int, kernel: str, weight: Weight, arrays: dict[str, Array], /) -> None: ...
    def check_status(self) -> None: ...
    def synchronize(self) -> None: ...
    def allocate(self, shape: list[int], dtype: str, pattern: bytes, /) -> object: ...
    def record(self, calls: Callable[[], None], /) -> Callable[[], None]: ...

class Sampling:
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    temperature: float
    top_k: int
    top_p: float
    min_p: float

class Request:
    prompt: list[int]
    sampling: Sampling
    seed: int | None
    max_tokens: int | None
    stop: list[str]
    ignore_eos: bool
    logprobs: int | None

class FinishReason(enum.Enum):
    none = 0
    stop = 1
    length = 2
    cancelled = 3
    error = 4

class TokenLogprobs:
    logprob: float
    top: list[tuple[int, float]]

class Output:
    id: int
    token_ids: list[int]
    text: str
    logprobs: list[TokenLogprobs]
    finish_reason: FinishReason
    error: str

class Outbox:
    def take(self) -> list[Output]: ...

class EngineOptions:
    device: str
    threads: int
    dtype: str
    quantize_int4: bool
    cache_size: int | None
    max_context: int | None
    max_batch: int
    step_tokens: int | None
    on_progress: Callable[[float], None]

class ModelInfo:
    family: str
    device: DeviceInfo
    dtype: str
    int4: bool
    vocabulary: int
    max_context: int
    cache_tokens: int
    cache_bytes: int
    weight_bytes: int
    sampling: Sampling

class EngineStats:
    running: int
    waiting: int
    free_pages: int
    total_pages: int
    preemptions: int
    free_memory: int

class Engine:
    model: ModelInfo
    def __init__(self, folder: Path, options: EngineOptions, /) -> None: ...
    def stats(self) -> EngineStats: ...
    def submit(self, request: Request, outbox: Outbox, streams: bool, /) -> int: ...
    def cancel(self, request: int, /) -> None: ...
    def logits(self, request: Request, /) -> NDArray[np.float32]: ...
