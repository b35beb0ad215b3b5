"""The saved results: a JSON file for each device, with what each step reported."""

import dataclasses
import functools
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.steps import steps_for

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "benchmarks/results"
LIMIT = "Memory's limit"

Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    date: str
    source: str
    """Its `source_digest`."""
    seconds: int
    setting: dict[str, Any]
    rows: list[Row]

    @property
    def device(self) -> str | None:
        """If the step names it."""
        found = re.search(r"\) on (.+?),", self.setting.get("engine", ""))
        return found[1] if found else self.setting.get("device")


Run = dict[str, Result]


def read(device: str) -> Run:
    path = FOLDER / f"{device}.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    return {name: Result(**result) for name, result in saved.items()}


def write(device: str, run: Run) -> None:
    FOLDER.mkdir(exist_ok=True)
    saved = {name: dataclasses.asdict(run[name]) for name in steps_for(device) if name in run}
    (FOLDER / f"{device}.json").write_text(json.dumps(saved, indent=1) + "\n")


def read_serving_peers() -> dict[str, Any]:
    """Other servers' figures for `tercel bench serve --work`. No step measures them."""
    return dict(json.loads((FOLDER / "serving-peers.json").read_text()))


def complete_runs() -> dict[str, Run]:
    """By device, with GPUs first."""
    runs = {device: read(device) for device in ("cuda", "rocm", "cpu")}
    return {device: run for device, run in runs.items() if run.keys() >= steps_for(device).keys()}


@functools.cache
def source_digest() -> str:
    """Of the product alone, so that writing its figures down does not change it."""
    digest = hashlib.sha256()
    for folder in "include", "src", "plugins", "python":
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".h", ".cpp", ".cu", ".py"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def by_engine(column: str, streams: int | None, *results: Result) -> dict[str, float]:
    """One column of benchmarks that have a row for each engine. The first that names an engine counts."""
    figures: dict[str, float] = {}
    for row in (row for result in results for row in result.rows):
        if row.get("streams") == streams and row[column] is not None:
            figures.setdefault(LIMIT if row["engine"].startswith(LIMIT) else row["engine"], row[column])
    return figures
