"""Chooses among the GGUF files of a repository or a folder, as llama.cpp's `repo:Q4_K_M` does."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from tercel.errors import CheckpointError

USUAL_TAGS = ["Q4_K_M", "Q8_0"]

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_COMPANIONS = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)


def choose(files: Iterable[str], tag: str | None, source: str) -> list[str]:
    """The parts of the one model that the tag names, in order. A tag may also be a file's whole name.

    Without a tag, it is the first of `USUAL_TAGS` that is there, or else the only model.
    """
    models = {_PART.sub(".gguf", file): file for file in files if file == tag or _is_model(file)}
    if not models:
        raise CheckpointError(f"{source} has no GGUF model")
    found = next(filter(None, (_tagged(models, each) for each in ([tag] if tag else USUAL_TAGS))), [])
    if len(found := found or ([] if tag else list(models))) != 1:
        problem = f"no GGUF file tagged {tag}" if not found else "several GGUF models"
        names = ", ".join(sorted(found or models)[:40])
        raise CheckpointError(f"{source} has {problem}: name one after a colon, by its tag, from {names}")
    file = models[found[0]]
    if not (part := _PART.search(file)):
        return [file]
    return [f"{file[: part.start()]}-{n:05}-of-{part[1]}.gguf" for n in range(1, int(part[1]) + 1)]


def _is_model(file: str) -> bool:
    name = PurePosixPath(file).name
    return name.endswith(".gguf") and not name.startswith(".") and not _COMPANIONS.search(name)


def _tagged(models: Iterable[str], tag: str) -> list[str]:
    """Of `x-Q4_K_M` and `x-UD-Q4_K_M`, the tag `Q4_K_M` names only the first."""
    whole = re.compile(rf"(^|[-./]){re.escape(tag.removesuffix('.gguf'))}[-.]", re.IGNORECASE)
    found = [name for name in models if whole.search(name)]
    return [name for name in found if not re.search(rf"\bUD-{re.escape(tag)}", name, re.IGNORECASE)] or found
