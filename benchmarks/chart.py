"""The README's chart: a row of panels for each device, with Tercel beside its peers and the limit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tercel.bench.report import format_cell

from benchmarks.manual import READ, WRITTEN
from benchmarks.results import LIMIT, ROOT, Row, Run, by_engine

FILE = ROOT / "docs/speed.svg"
_LABELS = {"Tercel, all four": "Tercel", "memory's limit": LIMIT, "unfused": "With unfused attention"}
_INK, _OURS, _THEIRS = "#24292f", "#c2410c", "#8c959f"


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    rates: dict[str, float]
    """By engine. More is faster."""


def panels_of(device: str, run: Run) -> list[Panel]:
    if device == "cpu":
        return [
            Panel("360M Q4_K_M, one stream", "tokens/s", by_engine(WRITTEN, 1, run["q4"])),
            Panel("360M Q4_K_M, a prompt", "tokens/s", by_engine(READ, 1, run["q4"])),
            Panel("1.7B Q4_K_M, one stream", "tokens/s", by_engine(WRITTEN, 1, run["k-quants"])),
        ]
    [passes] = (row for row in run["encode"].rows if row["model"][:4] == "bert" and row["batch"] == 8)
    [products] = (row for row in run["int4"].rows if row["rows"] == 1)
    return [
        Panel("7B int4, one stream", "tokens/s", by_engine(WRITTEN, 1, run["decode"], run["transformers"])),
        Panel(
            "A 7B layer's products, one row",
            "layers/s",
            _rates(products, 1, "Tercel", "cuBLAS", "PyTorch", "memory"),
        ),
        Panel("bert-base, 8 x 512", "sequences/s", _rates(passes, 8, "Tercel", "lean", "unfused")),
    ]


def _rates(row: Row, work: int, *starts: str) -> dict[str, float]:
    """From the microseconds in the columns whose names start so."""
    times = {name: taken for name, taken in row.items() if name.startswith(starts) and taken}
    return {_LABELS.get(name, name): 1e6 * work / taken for name, taken in times.items()}


def draw(runs: Mapping[str, Run]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if not runs:
        return
    style = {"svg.fonttype": "none", "svg.hashsalt": "tercel", "font.size": 9, "text.color": _INK}
    with matplotlib.rc_context(style):
        figure = Figure((9, 2.3 * len(runs)), layout="constrained")
        strips = figure.subfigures(len(runs), squeeze=False).flat
        for strip, (device, run) in zip(strips, runs.items(), strict=True):
            hardware = f"A CPU: {run['q4'].device}" if device == "cpu" else str(run["decode"].device)
            strip.suptitle(hardware, x=0.005, ha="left", weight="bold")
            panels = panels_of(device, run)
            most = max(len(panel.rates) for panel in panels)
            for axes, panel in zip(strip.subplots(1, len(panels)), panels, strict=True):
                _draw_panel(axes, panel, most)
        figure.savefig(FILE, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Any, panel: Panel, slots: int) -> None:
    order = sorted(panel.rates, key=lambda name: (name == LIMIT, -panel.rates[name]))
    for place, name in enumerate(order):
        colour = _OURS if name == "Tercel" else _THEIRS
        axes.barh(place, panel.rates[name], 0.36, color=colour, fill=name != LIMIT, edgecolor=colour)
        axes.text(0, place - 0.25, f"{name}: {format_cell(panel.rates[name])}")
    axes.set_title(f"{panel.title}, {panel.unit}", loc="left", size=9, style="italic")
    axes.set(xlim=(0, 1.1 * max(panel.rates.values())), ylim=(slots - 0.6, -0.7))
    axes.axis("off")
