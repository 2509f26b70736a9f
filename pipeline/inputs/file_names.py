"""What an input's files are called. Rows get published, so they name no folder from outside."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from pipeline.feedback.wording import public_name
from pipeline.records.values import Value

_RAW_BYTE = re.compile(r"[\udc80-\udcff]")


def as_text(path: Path | str) -> str:
    """A byte of a name that is not UTF-8 is written as in a URL, so that names stay distinct."""
    name = os.fsencode(path).decode(errors="surrogateescape")
    return _RAW_BYTE.sub(lambda byte: quote(byte[0], errors="surrogateescape"), name)


def place_of(path: Path, base: Path) -> str:
    """Where a file is, for a message: from `base`, unless that is a long way round."""
    is_near = path.absolute().parts[:2] == base.absolute().parts[:2]
    return as_text(os.path.relpath(path, base) if is_near else path)


def names_of(paths: Iterable[Path], base: Path) -> dict[Path, str]:
    """The path of a file within `base`, and the name alone of any other. A repeat is numbered."""
    places = {path: place_of(path, base) for path in paths}
    inside_first = sorted(places, key=lambda path: public_name(places[path]) != places[path])
    counts: Counter[str] = Counter()
    names = {}
    for path in inside_first:
        name = public_name(places[path])
        counts[name] += 1
        names[path] = name if counts[name] == 1 else f"{name} ({counts[name]})"
    return names


def with_public_sources(meta: Value) -> Value:
    """The `_meta` of another job's row, which an earlier release wrote with a file's whole path."""
    if not isinstance(meta, dict):
        return meta
    meta = dict(meta)
    source = meta.get("source")
    if isinstance(source, dict) and isinstance(file := source.get("file"), str):
        meta["source"] = source | {"file": public_name(file)}
    if "input" in meta:
        meta["input"] = with_public_sources(meta["input"])
    return meta
