"""Keys that W&B accepts for tables and other media."""

import re
import zlib

_MAX_ARTIFACT_NAME_LENGTH = 128
# W&B names a table's artifact "run-<run_id>-<key>[_table][-<6-character checksum>]".
_RESERVED_LENGTH = len("run--_table-123456")


def shorten_media_key(key: str, run_id: str) -> str:
    """Return `key`, or a shorter key with a checksum if W&B would reject it as an artifact or file name."""
    max_bytes = _MAX_ARTIFACT_NAME_LENGTH - _RESERVED_LENGTH - len(run_id)
    encoded = key.encode()
    # The key is also a relative path, on Windows too.
    safe_key = re.sub(r'\.\.|[<>:"\\|?*\x00-\x1f]', "_", key)
    if len(encoded) <= max_bytes and safe_key == key:
        return key
    suffix = f"-{zlib.crc32(encoded):08x}"
    return safe_key.encode()[: max_bytes - len(suffix)].decode(errors="ignore") + suffix
