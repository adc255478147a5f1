"""A run's `metrics.csv`, which a spreadsheet may have saved again since it was written."""

import csv
import io
import json
import re
from pathlib import Path

from ppo_lightning.errors import PPOError
from ppo_lightning.settings.rules import integer

CONFIG_FILE, METRICS_FILE = "config.yaml", "metrics.csv"
Row = dict[str, str]


def read_rows(path: Path) -> list[Row]:
    """Each has its `step`, and the cells that are not empty. Numbers get a decimal point."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        return _parse(text) if text.strip() else []
    except (OSError, ValueError, csv.Error) as error:
        raise PPOError(f"{path} cannot be read as a table of metrics: {error}") from error


def _parse(text: str) -> list[Row]:
    delimiter = csv.Sniffer().sniff(text.splitlines()[0], ",;\t").delimiter
    header, *lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    header = [name.strip() for name in header]
    if header.count("step") != 1:
        raise ValueError("its first line must name the columns, with `step` among them.")
    if lines and len(lines[-1]) < len(header) and not text.endswith(("\n", "\r")):
        # A run in progress, or one that was killed, may have written half a line.
        lines.pop()
    rows = []
    for number, cells in enumerate(lines, 2):
        if any(map(str.strip, cells[len(header) :])):
            raise ValueError(f"line {number} has more cells than there are columns.")
        row = {
            name: cell.strip() for name, cell in zip(header, cells, strict=False) if cell.strip()
        }
        if delimiter != ",":
            row = {
                name: re.sub(r"^([-+]?\d+),(?=\d+([eE][-+]?\d+)?$)", r"\1.", cell)
                for name, cell in row.items()
            }
        if row:
            rows.append(
                row | {"step": str(integer(0).apply(f"the step in line {number}", row.get("step")))}
            )
    return rows
