"""A reader for the transaction log that the W&B client writes for an offline run."""

import json
import struct
from pathlib import Path
from types import SimpleNamespace

import wandb
from wandb.proto.wandb_internal_pb2 import Record

BLOCK_SIZE = 32768
HEADER_SIZE = 7
FINAL_CHUNK_TYPES = (1, 4)


def read_records(path):
    """Yield the records of a LevelDB-style log: blocks of chunks, each with a checksum, a length and a type."""
    data = path.read_bytes()
    offset = HEADER_SIZE
    payload = b""
    while offset + HEADER_SIZE <= len(data):
        block_remainder = BLOCK_SIZE - offset % BLOCK_SIZE
        if block_remainder < HEADER_SIZE:
            offset += block_remainder
            continue
        _, length, chunk_type = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + HEADER_SIZE : offset + HEADER_SIZE + length]
        offset += HEADER_SIZE + length
        if chunk_type in FINAL_CHUNK_TYPES:
            yield Record.FromString(payload)
            payload = b""


def parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_run(directory):
    """Return the config, summary, history, metric definitions and files of the one finished run in `directory`.

    `stored` maps the names of artifact files, such as tables and their images, to local paths.
    """
    wandb.teardown()  # finish() can return before the client's service has flushed the log.
    (path,) = {match.resolve() for match in Path(directory).rglob("*.wandb")}
    run = SimpleNamespace(config={}, summary={}, history=[], metrics=[], stored={}, files=path.parent / "files")
    for record in read_records(path):
        run.config.update(parse_items([*record.run.config.update, *record.config.update]))
        run.summary.update(parse_items(record.summary.update))
        run.stored.update({entry.path: Path(entry.local_path) for entry in record.artifact.manifest.contents})
        if record.HasField("history"):
            run.history.append(parse_items(record.history.item))
        if record.HasField("metric"):
            run.metrics.append(record.metric)
    return run
