"""Read an offline W&B run back from its file."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32 * 1024, 7
FULL, LAST = 1, 4


def records(path):
    """After a header, blocks of fragments, each behind its checksum, length and type."""
    content, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(content):
        if (left := -position % BLOCK) and left < HEADER:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        position += HEADER + length
        pending += content[position - length : position]
        if kind in (FULL, LAST):
            yield Record.FromString(pending)
            pending = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class OfflineRun:
    def __init__(self, path):
        self.folder, self._records = path.parent, list(records(path))
        self.id = self.of_kind("run")[0].run_id
        self.history = [_values(row.item) for row in self.of_kind("history")]
        configs = [run.config for run in self.of_kind("run")] + self.of_kind("config")
        self.config = _values(item for config in configs for item in config.update)

    def of_kind(self, kind):
        return [getattr(record, kind) for record in self._records if record.HasField(kind)]

    def series(self, key):
        return [(row["trainer/global_step"], row[key]) for row in self.history if key in row]


def offline_runs():
    paths = sorted(
        Path().glob("**/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns
    )
    return [OfflineRun(path) for path in paths]
