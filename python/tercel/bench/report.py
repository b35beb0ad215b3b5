"""What a benchmark gives back."""

from dataclasses import dataclass, field

Row = dict[str, str | int | float | None]


@dataclass
class Report:
    setting: dict[str, object]
    """What holds for every row."""
    rows: list[Row] = field(default_factory=list)
