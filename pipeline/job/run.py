"""How a job is run. Nothing here changes a result, so nothing here is in a request's key."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, PlainValidator, ValidationInfo, model_validator

from pipeline.job.fields import (
    Clock,
    Count,
    Duration,
    Fraction,
    JobPath,
    Memory,
    Section,
    Text,
    listed,
    locate,
    parse_size,
    shorthand,
    switch,
)
from pipeline.job.generation import ModelOrName


class Draft(Section):
    """Speculation with a draft model."""

    draft: ModelOrName
    block_size: Count | None = None


class Tls(Section):
    """The PEM files that authenticate this machine to a Dask scheduler."""

    ca: JobPath
    cert: JobPath
    key: JobPath | None = None


class Cluster(Section):
    """A Dask scheduler to join, or a number of local workers to start."""

    address: Text | None = None
    workers: Count | None = None
    tls: Tls | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.address is None) == (self.workers is None):
            raise ValueError("give either address or workers")
        return self


def _prefix_cache(value: object, info: ValidationInfo) -> bool | int | list[Path]:
    value = switch(value)
    if isinstance(value, bool):
        return value
    size = parse_size(value)
    if size is not None:
        return size
    names = [name for name in listed(value) if isinstance(name, str | Path)]
    if len(names) < len(listed(value)):
        raise ValueError("expected true, false, a size, or files from `pipeline cache`")
    return [locate(name, info) for name in names]


Auto = Annotated[
    Count | None,
    BeforeValidator(
        lambda value: None if value == "auto" else value,
        json_schema_input_type=Count | Literal["auto"],
    ),
]
PrefixCache = Annotated[
    bool | int | list[Path],
    PlainValidator(_prefix_cache, json_schema_input_type=bool | int | str | list[str]),
]
ClusterOrAddress = Annotated[Cluster, shorthand(lambda text: {"address": text}, str | Cluster)]


class RunSpec(Section):
    """Settings that change speed and timing, and no result."""

    batch_size: Auto = None
    prefill_step: Auto = None
    memory: Memory | None = None
    """A size such as 8GB, or a share such as 60%."""
    prefix_cache: PrefixCache = False
    """Keep long prefixes on disk: true, a size, or files from `pipeline cache`."""
    attention: Literal["auto", "shared", "fused"] = "auto"
    speculate: Annotated[Literal["auto", "ngram", False] | Draft, BeforeValidator(switch)] = "auto"
    optimize: bool = True
    """Skip the work whose result is sure to be thrown away. The dataset is the same."""
    until: Clock | None = None
    """Stop at this time of day."""
    duration: Duration | None = None
    """Stop after this long, such as 6h."""
    max_error_rate: Fraction = 0.5
    """Stop when more than this share of rows fails. 1 turns it off."""
    cluster: ClusterOrAddress | None = None
