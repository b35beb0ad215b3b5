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

    if (cached := _in_cache(name)) and _is_whole(name, cached, weights):
        return cached
    folder = _download(name, "config.json").parent
    _complete(name, folder, _SETTINGS)
    check(folder)
    if weights:
        _complete(name, folder, _WEIGHTS)
    return folder


def _in_cache(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # slow to import, and a folder does not need it

    repository, _, revision = name.partition("@")
    with contextlib.suppress(OSError, ValueError):  # the download will say what is wrong
        if isinstance(
            config := try_to_load_from_cache(repository, "config.json", revision=revision or None), str
        ):
            return Path(config).parent
    return None


def _is_whole(name: str, folder: Path, weights: bool) -> bool:
    """Other tools cache only the files that they read, and any of the rest may change the results."""
    try:
        return not _missing(name, folder, _SETTINGS + _WEIGHTS * weights)
    except CheckpointError:  # offline, what is there has to do
        return not weights or any(folder.glob("*.safetensors"))


def _complete(name: str, folder: Path, patterns: list[str]) -> None:
    """File by file, because some mirrors lack the route by which `snapshot_download` lists them."""
    for file in _missing(name, folder, patterns):
        _download(name, file, commit=folder.name)


def _missing(name: str, folder: Path, patterns: list[str]) -> list[str]:
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined, unused-ignore]

    listing = _listing(name, commit=folder.name)
    wanted = filter_repo_objects(listing, allow_patterns=patterns, ignore_patterns=_UNWANTED)
    return [file for file in wanted if not (folder / file).exists()]


def _listing(name: str, commit: str) -> list[str]:
    """A commit's files, for which the Hub is asked only once."""
    from huggingface_hub import constants, model_info

    record = Path(constants.HF_ASSETS_CACHE, "tercel", f"{commit}.json")
    with contextlib.suppress(CheckpointError, KeyError):
        return list(read_json(record)["files"])
    try:
        siblings = model_info(name.partition("@")[0], revision=commit, timeout=10).siblings
    except Exception as error:  # its HTTP library, and so the errors, differ between releases
        raise _unavailable(name, error) from error
    if not (files := [sibling.rfilename for sibling in siblings or []]):
        raise CheckpointError(f"cannot download {name}: the Hub lists none of its files")
    with contextlib.suppress(OSError):  # a cache may be read-only
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"files": files}))
    return files


def _download(name: str, file: str, *, commit: str | None = None) -> Path:
    """Into a folder that is named for the commit."""
    from huggingface_hub import errors, hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, file, revision=commit or revision or None))
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{name} is gated: accept its terms on the Hub, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(f"{name} is neither a folder nor a model that the Hub shows you") from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{repository} has no revision {revision or 'main'}") from error
    except errors.LocalEntryNotFoundError as error:
        raise _unavailable(name, error.__cause__) from error
    except errors.EntryNotFoundError as error:
        raise CheckpointError(f"{name} has no {file}") from error
    except Exception as error:  # as above
        raise CheckpointError(f"cannot download {name}: {first_line(error)}") from error


def _unavailable(name: str, cause: BaseException | None) -> CheckpointError:
    response = getattr(cause, "response", None)
    trouble = "cannot be reached" if response is None else f"answers with status {response.status_code}"
    return CheckpointError(f"{name} is not a folder or in the cache, and the Hub {trouble}")
