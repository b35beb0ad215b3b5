"""What a benchmark gives back."""

from dataclasses import dataclass, field

Row = dict[str, str | int | float | None]


@dataclass
class Report:
    setting: dict[str, object]
    """What holds for every row."""
    rows: list[Row] = field(default_factory=list)


def format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"
    return "" if value is None else str(value)
