"""The hashes that name rows and answers. Changing one orphans every stored answer."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from typing import Any

from pipeline import values
from pipeline.records import Constraint, Model, Request, Sampling

# Where a model is kept does not change what it says; its fingerprint covers the files.
_PLACES = {"name", "revision", "adapter_path"}


def digest(value: Any) -> str:
    """128 bits in hex, which depend on the order of a mapping's keys."""
    return hashlib.blake2b(values.dumps(value), digest_size=16).hexdigest()


def row_id(columns: dict[str, Any]) -> str:
    return hashlib.blake2b(values.canonical(columns), digest_size=8).hexdigest()


def draw_seed(*what: Any) -> int:
    """64 bits of randomness that belong to `what` alone."""
    return int(digest(what)[:16], 16)


def request_key(request: Request, draw: Any) -> str:
    """The name of an answer. `draw` tells apart the rows, samples and attempts that ask alike."""
    options = _options(request.model, request.sampling, request.constraint)
    extras = {
        "tools": request.tools,
        "thinking": request.thinking,
        "thinking_budget": request.thinking_budget,
    }
    given = {name: value for name, value in extras.items() if value is not None}
    return digest([options, request.messages, given, draw])


def model_identity(model: Model) -> dict[str, Any]:
    return {name: value for name, value in changed_fields(model).items() if name not in _PLACES}


def changed_fields(record: Any) -> dict[str, Any]:
    """A record without its defaults, so that a release that adds an option keeps every key."""
    fields = sorted(dataclasses.fields(record), key=lambda field: field.name)
    pairs = ((field, getattr(record, field.name)) for field in fields)
    return {field.name: value for field, value in pairs if value != field.default}


@functools.lru_cache(maxsize=256)
def _options(model: Model, sampling: Sampling, constraint: Constraint | None) -> str:
    shape = changed_fields(constraint) if constraint else None
    return digest([model_identity(model), changed_fields(sampling), shape])
