"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from tercel import _native
from tercel.errors import CheckpointError, Error, InvalidArgument
from tercel.hub.files import read_json
from tercel.hub.snapshot import Snapshot
from tercel.prompts.sentence_settings import MODULE_CONFIGS, read_modules, takes_messages

_PART = r"\w[\w.-]*"
_HUB_ID = re.compile(rf"{_PART}(/{_PART})?(@{_PART}(/{_PART})*)?", re.ASCII)
_WEIGHTS = "model.safetensors"
_INDEX = ".index.json"


def resolve(
    model: str | os.PathLike[str],
    check: Callable[[Path], object],
    *,
    weights: bool = True,
    encodes: bool = False,
) -> Path:
    """The folder of a path, or of a Hub id with an optional `@revision`. Only uncached files are downloaded.

    `check` sees the config and the tokenizer, and may refuse the model before its weights are downloaded.
    `encodes` says that the model is to be an encoder, even if it could generate.
    """
    if not isinstance(model, str | os.PathLike):
        raise InvalidArgument(f"a model is a Hub id or a folder, not {type(model).__name__}")
    name = os.fspath(model)
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if name and os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on some names)
        return folder
    if os.path.isfile(folder):  # noqa: PTH113
        advice = "Tercel does not read GGUF" if folder.suffix == ".gguf" else "pass the checkpoint's folder"
        raise CheckpointError(f"{name!r} is a file, and neither a folder nor a Hub id: {advice}")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name) or os.path.lexists(folder):
        raise CheckpointError(f"{name!r} is neither a folder nor a Hub id")

    snapshot = Snapshot(name)
    with contextlib.suppress(Error):  # `check` or the loader will say what is wrong with the config
        encodes = encodes or _native.is_encoder(snapshot.folder)
    for file in ("adapter_config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json"):
        snapshot.fetch(file, is_rare=True)
    _fetch_tokenizer(snapshot)
    stages = _fetch_modules(snapshot, encodes)
    if not encodes:
        snapshot.fetch("generation_config.json")
    if not encodes or takes_messages(snapshot.folder):
        _fetch_chat_templates(snapshot)
    check(snapshot.folder)
    if weights:
        _fetch_weights(snapshot)
        for stage in stages:
            snapshot.fetch(f"{stage}/{_WEIGHTS}")
    return snapshot.folder


def _fetch_tokenizer(snapshot: Snapshot) -> None:
    if not snapshot.fetch("tokenizer.json"):
        snapshot.fetch("vocab.txt")
    snapshot.fetch("tokenizer_config.json")
    config = read_json(snapshot.folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        # A config with `backend` is from transformers 5, which writes neither file.
        for file in ("special_tokens_map.json", "added_tokens.json"):
            snapshot.fetch(file, is_rare="backend" in config)


def _fetch_chat_templates(snapshot: Snapshot) -> None:
    has_template = "chat_template" in read_json(snapshot.folder / "tokenizer_config.json")
    snapshot.fetch("chat_template.jinja", is_rare=has_template)
    for file in ("chat_template.json", *snapshot.matching("additional_chat_templates/*.jinja")):
        snapshot.fetch(file, is_rare=True)


def _fetch_modules(snapshot: Snapshot, encodes: bool) -> list[str]:
    """Fetches sentence-transformers' settings. Returns the folders of the stages that have weights."""
    if not snapshot.fetch("modules.json", is_rare=not encodes):
        return []
    snapshot.fetch("config_sentence_transformers.json")
    any(snapshot.fetch(file, is_rare=file != MODULE_CONFIGS[0]) for file in MODULE_CONFIGS)
    kinds = {file.partition("/")[0]: "" for file in snapshot.matching("[0-9]_*/config.json")}
    with contextlib.suppress(CheckpointError):  # `check` will say what is wrong with the file
        kinds |= read_modules(snapshot.folder)
    for stage, kind in kinds.items():
        if stage:
            snapshot.fetch(f"{stage}/config.json", is_rare=kind == "Normalize")
    return [stage for stage, kind in kinds.items() if kind == "Dense"]


def _fetch_weights(snapshot: Snapshot) -> None:
    if named := read_json(snapshot.folder / "config.json").get("transformers_weights"):
        files = [str(named)]
    elif snapshot.fetch(_WEIGHTS, is_rare=(snapshot.folder / (_WEIGHTS + _INDEX)).exists()):
        files = []
    elif snapshot.fetch(_WEIGHTS + _INDEX):
        files = [_WEIGHTS + _INDEX]
    else:
        # Older GPTQ tools put their settings in the file's name. Mistral's repositories hold a second copy
        # of the weights, in its own format, whose name starts with "consolidated".
        files = [file for file in snapshot.matching("*.safetensors") if not file.startswith("consolidated")]
    for file in files:
        if snapshot.fetch(file) and file.endswith(_INDEX):
            shards = read_json(snapshot.folder / file).get("weight_map")
            for shard in sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []:
                snapshot.fetch(str(PurePosixPath(file).parent / shard))
