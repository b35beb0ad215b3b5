"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from tercel.errors import CheckpointError, first_line
from tercel.files import read_json

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SETTINGS = [
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "*.index.json",
    "vocab.txt",
    "added_tokens.json",
    "modules.json",
    "config_sentence_transformers.json",
]
# Other runtimes' copies of the same weights. Only sentence-transformers' stages have folders like 1_Pooling.
_UNWANTED = ["[!0-9]*/*", "[0-9][!_]*/*", "consolidated*"]


def resolve(model: str | os.PathLike[str], check: Callable[[Path], object], *, weights: bool = True) -> Path:
    """The folder of a path or a Hub id. A whole copy in the cache is used without asking the Hub.

    `check` sees the small files, and may refuse the model before its weights are downloaded.
    """
    name = os.fspath(model)
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if name and os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on some names)
        return folder
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name) or os.path.lexists(folder):
        raise CheckpointError(f"{name!r} is neither a folder nor a Hub id")

    with contextlib.suppress(CheckpointError):
        folder = _snapshot(name, _SETTINGS, cached=True)
        if (
            (folder / "config.json").exists()
            and (not weights or _is_whole(folder))
            and _knows_stages(name, folder)
        ):
            return folder
    folder = _snapshot(name, _SETTINGS)
    check(folder)
    if not _knows_stages(name, folder):
        from huggingface_hub import hf_hub_download

        with contextlib.suppress(Exception):  # the cache now notes that there is no such file
            hf_hub_download(name, "modules.json")
    return _snapshot(name, ["*.safetensors"]) if weights else folder


def _is_whole(folder: Path) -> bool:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if isinstance(shards, dict):
        has_weights = all((folder / str(shard)).exists() for shard in shards.values())
    else:
        has_weights = any(folder.glob("*.safetensors"))
    has_tokenizer = any((folder / name).exists() for name in ("tokenizer.json", "vocab.txt"))
    has_stages = all(any(stage.glob("*.safetensors")) for stage in folder.glob("[0-9]_Dense"))
    return has_weights and has_tokenizer and has_stages


def _knows_stages(name: str, folder: Path) -> bool:
    """transformers fills a cache without sentence-transformers' files, which change an encoder's results."""
    from huggingface_hub import try_to_load_from_cache

    is_encoder = read_json(folder / "config.json").keys() & {"type_vocab_size", "hidden_dim"}
    return not is_encoder or try_to_load_from_cache(name, "modules.json") is not None


def _snapshot(name: str, patterns: list[str], *, cached: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it

    try:
        return Path(
            snapshot_download(
                name, allow_patterns=patterns, ignore_patterns=_UNWANTED, local_files_only=cached
            )
        )
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{name} is gated: accept its terms on the Hub, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(f"{name} is neither a folder nor a model that the Hub shows you") from error
    except errors.LocalEntryNotFoundError as error:
        raise CheckpointError(
            f"{name} is not a folder or in the cache, and the Hub cannot be reached"
        ) from error
    except Exception as error:  # its HTTP library, and so the errors, differ between releases
        raise CheckpointError(f"cannot download {name}: {first_line(error)}") from error
