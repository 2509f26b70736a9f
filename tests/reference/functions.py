"""The user's code in the generated jobs."""

import json
import zlib

calls = []


def checksum(row):
    """Depends on every column, and on the row's identity. It fails for one row in eight."""
    calls.append("checksum")
    columns = {name: row[name] for name in row if name != "_meta" and "_messages" not in name}
    seen = [columns, row["_meta"]["id"], row["_meta"]["sample"]]
    number = zlib.crc32(json.dumps(seen, sort_keys=True).encode())
    if number % 8 == 0:
        raise ValueError("an unlucky row")
    return number // 8 % 4


def double(row):
    calls.append("double")
    return row["x"] * 2


def halve(number: int) -> int:
    """Halve an even number."""
    calls.append("halve")
    if number % 2:
        raise ValueError("it is odd")
    return number // 2
