"""Reads and writes a run's `metrics.jsonl`, and the `metrics.csv` that is derived from it.

People open the CSV in spreadsheets, which lock it and save it in dialects of their own. So it is
read only in a folder without `metrics.jsonl`, such as one of Lightning's `CSVLogger`.
"""

import contextlib
import csv
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ppo_lightning.checkpoint.atomic import replacing
from ppo_lightning.errors import PPOError
from ppo_lightning.settings.rules import integer

CONFIG_FILE, RECORD_FILE, CSV_FILE = "config.yaml", "metrics.jsonl", "metrics.csv"
Row = dict[str, Any]


def metrics_in(folder: Path) -> Path | None:
    """Return the folder's `metrics.jsonl`, or else its `metrics.csv`, or else None."""
    return next(filter(Path.exists, (folder / RECORD_FILE, folder / CSV_FILE)), None)


def read_rows(path: Path) -> list[Row]:
    """Return the rows of a metrics file, each with its `step`.

    An incomplete last line is skipped, since a run in progress or a killed one may leave that.
    """
    try:
        text = path.read_text("utf-8-sig")
        rows = _csv_rows(text) if path.name == CSV_FILE else map(json.loads, text.split("\n")[:-1])
        return [row | {"step": integer(0).apply("each step", row.get("step"))} for row in rows]
    except (OSError, ValueError, TypeError, csv.Error) as error:
        form = "UTF-8 with commas" if path.name == CSV_FILE else "one JSON object a line"
        raise PPOError(
            f"{path} cannot be read as a table of metrics: {str(error).rstrip('.')}. Save it as "
            f"{form}, or move it away."
        ) from error


def _csv_rows(text: str) -> Iterator[Row]:
    """Yield the rows of a CSV text, without empty cells or an incomplete last line."""
    rows = list(csv.DictReader(io.StringIO(text)))
    if rows and None in rows[-1].values() and not text.endswith("\n"):
        rows.pop()
    for row in rows:
        if None in row or "step" not in row:
            raise ValueError("its first line must name every column, with `step` among them")
        yield {name: _number_or_text(cell) for name, cell in row.items() if cell}


def _number_or_text(cell: str) -> float | str:
    with contextlib.suppress(ValueError):
        return int(cell) if cell.isdecimal() else float(cell)
    return cell


class MetricsWriter:
    """Appends rows of metrics to the `metrics.jsonl` and `metrics.csv` in a run's folder.

    Existing rows are kept up to `last_step`. Later ones are dropped, because the resumed run will
    log those steps again.
    """

    def __init__(self, folder: Path, last_step: int) -> None:
        self._record, self._csv = folder / RECORD_FILE, folder / CSV_FILE
        earlier = read_rows(path) if (path := metrics_in(folder)) else []
        self._unsaved = [row for row in earlier if row["step"] <= last_step]
        # The files' sizes and columns after the last write that succeeded.
        self._record_size = self._csv_size = 0
        self._columns: list[str] = []

    def add(self, rows: Sequence[Row]) -> None:
        """Append rows to `metrics.jsonl` and `metrics.csv`. The next call redoes a failed write."""
        self._unsaved += rows
        if self._unsaved:
            self._add_to_record(self._unsaved)
        rows, self._unsaved = self._unsaved, []
        if self._record_size:
            self._add_to_csv(rows)

    def _add_to_record(self, rows: Sequence[Row]) -> None:
        """Append rows to `metrics.jsonl`. The first write replaces the whole file."""
        lines = "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()
        with self._record.open("r+b") if self._record_size else replacing(self._record) as file:
            # Overwrite whatever a failed attempt has left.
            file.seek(self._record_size)
            file.write(lines)
        self._record_size += len(lines)

    def _add_to_csv(self, rows: Sequence[Row]) -> None:
        """Append rows to the CSV, or rebuild it if it was changed or needs a new column."""
        size, self._csv_size = self._csv_size, 0
        is_untouched = size and self._csv.exists() and self._csv.stat().st_size == size
        if is_untouched and set[str]().union(*rows).issubset(self._columns):
            with self._csv.open("ab") as file:
                file.write(self._as_csv(rows))
        else:
            rows = read_rows(self._record)
            self._columns = sorted(set[str]().union(*rows))
            with replacing(self._csv) as file:
                file.write(self._as_csv([{name: name for name in self._columns}, *rows]))
        self._csv_size = self._csv.stat().st_size

    def _as_csv(self, rows: Sequence[Row]) -> bytes:
        csv.DictWriter(text := io.StringIO(), self._columns).writerows(rows)
        return text.getvalue().encode()
