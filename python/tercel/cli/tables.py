"""Reads one column of a CSV or TSV file."""

import csv
import itertools
from collections.abc import Callable, Iterator

from tercel.errors import InvalidArgument

SUFFIXES = {".csv": ",;\t", ".tsv": "\t"}
"""The delimiters that each may have. Where the comma marks decimals, spreadsheets write semicolons."""

_MOST_CHARACTERS = 1 << 24


def read_column(
    lines: Iterator[str], delimiters: str, column: str, refusal: Callable[[int, str], InvalidArgument]
) -> Iterator[tuple[int, str | None, str | None]]:
    """For each row below the header: its line's number, its text (None if the row is blank) and its id."""
    csv.field_size_limit(_MOST_CHARACTERS)
    # Excel may name the delimiter on a line of its own, above the header.
    filled = ((at, line) for at, line in enumerate(lines, 1) if line.strip() and not line.startswith("sep="))
    number, header = next(filled, (0, ""))
    if not header:
        return
    first = number
    try:
        delimiter = max(delimiters, key=lambda each: len(next(csv.reader([header], delimiter=each))))
        rows = csv.reader(
            itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        names = [name.strip() for name in next(rows)]
        places = _places(names, column)
        if len(places) != 1:
            problem = f"names the column {column!r} twice" if places else f"has no column {column!r}"
            raise refusal(
                number,
                f"{problem}: name one with --field. As the header, this line names {str(names)[1:-1]:.300}",
            )
        id_place = next(iter(_places(names, "id")), None)
        number = first + rows.line_num
        for row in rows:
            if not "".join(row).strip("\x1a \t"):
                yield number, None, None
            elif len(row) <= places[0] or any(row[len(names) :]):
                raise refusal(
                    number, f"has {len(row)} cells, and the header has {len(names)}: check its quotes"
                )
            else:
                yield (
                    number,
                    row[places[0]],
                    row[id_place] if id_place is not None and id_place < len(row) else None,
                )
            number = first + rows.line_num
    except csv.Error as error:
        raise refusal(number, f"starts a row that is not valid CSV ({error}): check its quotes") from error


def _places(names: list[str], column: str) -> list[int]:
    """Case counts only where it tells two columns apart."""
    exact = [at for at, name in enumerate(names) if name == column]
    return exact or [at for at, name in enumerate(names) if name.casefold() == column.casefold()]
