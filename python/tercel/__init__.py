"""Tercel runs Hugging Face transformer checkpoints on its own fused attention and int4 kernels."""

from tercel import onnxruntime
from tercel.completion import Completion, Stream, TokenLogprobs
from tercel.encoder import Encoder
from tercel.errors import CheckpointError, DeviceError, Error, InvalidArgument, OutOfMemory, TruncationWarning
from tercel.int4 import Int4Linear
from tercel.llm import LLM
from tercel.scores import Classification, Ranked

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CheckpointError",
    "Classification",
    "Completion",
    "DeviceError",
    "Encoder",
    "Error",
    "Int4Linear",
    "InvalidArgument",
    "OutOfMemory",
    "Ranked",
    "Stream",
    "TokenLogprobs",
    "TruncationWarning",
    "onnxruntime",
]
