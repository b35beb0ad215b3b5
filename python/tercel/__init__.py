"""Tercel runs Hugging Face transformer checkpoints on its own fused attention and int4 kernels."""

from tercel.completion import Completion, Stream, TokenLogprobs
from tercel.errors import CheckpointError, DeviceError, Error, InvalidArgument, OutOfMemory
from tercel.int4 import Int4Linear
from tercel.llm import LLM

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CheckpointError",
    "Completion",
    "DeviceError",
    "Error",
    "Int4Linear",
    "InvalidArgument",
    "OutOfMemory",
    "Stream",
    "TokenLogprobs",
]
