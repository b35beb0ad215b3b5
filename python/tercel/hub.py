"""Finds a model's folder: on disk, in the Hugging Face cache, or by downloading it."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from tercel.errors import CheckpointError, InvalidArgument, first_line
from tercel.files import read_json

_PART = r"\w[\w.-]*"
_HUB_ID = re.compile(rf"{_PART}(/{_PART})?(@{_PART}(/{_PART})*)?", re.ASCII)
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
_WEIGHTS = ["*.safetensors"]


def resolve(model: str | os.PathLike[str], check: Callable[[Path], object], *, weights: bool = True) -> Path:
    """The folder of a path, or of a Hub id with an optional `@revision`. A whole copy in the cache is kept.

    `check` sees the small files, and may refuse the model before its weights are downloaded.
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

    with contextlib.suppress(CheckpointError):
        folder = _snapshot(name, _SETTINGS, cached=True)
        if _is_whole(name, folder, weights):
            return folder
    folder = _snapshot(name, _SETTINGS)
    check(folder)
    _listing(name, folder.name)  # so that the next time needs no Hub
    return _snapshot(name, _WEIGHTS) if weights else folder


def _is_whole(name: str, folder: Path, weights: bool) -> bool:
    """Other tools cache only the files that they read, and any of the rest may change the results."""
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined, unused-ignore]

    listing = _listing(name, folder.name)
    if listing is None:
        return (folder / "config.json").exists() and (not weights or any(folder.glob("*.safetensors")))
    patterns = _SETTINGS + _WEIGHTS * weights
    wanted = filter_repo_objects(listing, allow_patterns=patterns, ignore_patterns=_UNWANTED)
    return all((folder / file).exists() for file in wanted)


def _listing(name: str, commit: str) -> list[str] | None:
    """A commit's files, for which the Hub is asked only once. None if it does not say."""
    from huggingface_hub import constants, model_info

    record = Path(constants.HF_ASSETS_CACHE, "tercel", f"{commit}.json")
    with contextlib.suppress(CheckpointError, KeyError):
        return list(read_json(record)["files"])
    try:
        siblings = model_info(name.partition("@")[0], revision=commit, timeout=10).siblings
    except Exception:  # as below
        return None
    if not (files := [sibling.rfilename for sibling in siblings or []]):
        return None
    with contextlib.suppress(OSError):  # a cache may be read-only
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"files": files}))
    return files


def _snapshot(name: str, patterns: list[str], *, cached: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=_UNWANTED,
                local_files_only=cached,
            )
        )
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{name} is gated: accept its terms on the Hub, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(f"{name} is neither a folder nor a model that the Hub shows you") from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repository} has no revision {revision or 'main'}") from error
    except errors.LocalEntryNotFoundError as error:
        response = getattr(error.__cause__, "response", None)
        trouble = "cannot be reached" if response is None else f"answers with status {response.status_code}"
        raise CheckpointError(f"{name} is not a folder or in the cache, and the Hub {trouble}") from error
    except Exception as error:  # its HTTP library, and so the errors, differ between releases
        raise CheckpointError(f"cannot download {name}: {first_line(error)}") from error
