"""The hashes that name rows and answers. Changing one orphans every stored answer."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from typing import Any

from pipeline.records import values
from pipeline.records.requests import Constraint, Model, Sampling

# Where a model is kept does not change what it says; its fingerprint covers the files.
_PLACES = {"name", "revision", "adapter_path"}


def digest(value: Any) -> str:
    """128 bits in hex, which depend on the order of a mapping's keys."""
    return hashlib.blake2b(values.dumps(value), digest_size=16).hexdigest()


def row_id(columns: dict[str, Any]) -> str:
    return hashlib.blake2b(values.canonical(columns), digest_size=8).hexdigest()


def of_request(
    asked: Any, model: Model, sampling: Sampling, constraint: Constraint | None, **options: Any
) -> tuple[str, int]:
    """A request's key and its seed. `asked` is its messages, and its row, sample and attempt.

    The seed depends on nothing else, so a higher `max_tokens` continues the same text.
    """
    drawn = digest(asked)
    given = sorted(option for option in options.items() if option[1] is not None)
    return digest([drawn, _settings(model, sampling, constraint), given]), int(drawn[:16], 16)


def model_identity(model: Model) -> dict[str, Any]:
    return {name: value for name, value in changed_fields(model).items() if name not in _PLACES}


def changed_fields(record: Any) -> dict[str, Any]:
    """A record without its defaults, so that a release that adds an option keeps every key."""
    defaults = _defaults(record.__class__)
    return {
        name: value for name, default in defaults if (value := getattr(record, name)) != default
    }


@functools.cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    """A field that is left out of comparisons is only a label, and stays out of keys too."""
    return sorted((each.name, each.default) for each in dataclasses.fields(kind) if each.compare)


@functools.lru_cache(maxsize=256)
def _settings(model: Model, sampling: Sampling, constraint: Constraint | None) -> str:
    shape = changed_fields(constraint) if constraint else None
    return digest([model_identity(model), changed_fields(sampling), shape])
