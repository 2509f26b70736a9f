"""The user's code in the generated jobs."""

import json
import zlib

import pipeline

calls = []  # each as JSON: the function's name, and what it was given


def _note(*call):
    calls.append(json.dumps(call, sort_keys=True))


def _columns(row):
    """Rows that differ only in their `_meta` may share a stored result."""
    return _without_companions({name: row[name] for name in row if name != "_meta"})


def checksum(row):
    """Depends on every column, and on the row's identity. It fails for one row in eight."""
    seen = [_columns(row), row["_meta"]["id"], row["_meta"]["sample"]]
    _note("checksum", seen)
    number = zlib.crc32(json.dumps(seen, sort_keys=True).encode())
    if number % 8 == 0:
        raise ValueError("an unlucky row")
    return number // 8 % 4


def _without_companions(value):
    """Those of a column that was replaced may be null or absent."""
    if isinstance(value, list):
        return [_without_companions(each) for each in value]
    if not isinstance(value, dict):
        return value
    names = [name for name in value if not name.endswith(("_messages", "_calls"))]
    return {name: _without_companions(value[name]) for name in names}


def double(row):
    _note("double", _columns(row))
    return row["x"] * 2


def debate(row, rounds: int, step: int):
    """Asks one question after another, and then several at once. It drops some rows."""
    about = f"Ask {step} for {row['_meta']['id']}, {row['_meta']['sample']}"
    _note("debate", about, _columns(row))
    said = ""
    for _ in range(rounds):
        said = yield pipeline.Ask(f"{about} (shaky): {said}")
    if said == "elm":
        raise pipeline.Drop("it said elm")
    digits = ["0", "1", "2"]
    votes = yield [pipeline.Ask(f"{about} {each} {said}", choices=digits) for each in row["items"]]
    return sum(map(int, votes))


def halve(number: int, asker: int) -> int:
    """Halve an even number."""
    _note("halve", number, asker)
    if number % 2:
        raise ValueError("it is odd")
    return number // 2
