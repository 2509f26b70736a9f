"""Copies model and adapter folders to the workers that lack them. Hub models they fetch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

from pipeline.records import Model
from pipeline.system import hub
from pipeline.system.folders import cache_folder

CHUNK = 16 * 1024**2

T = TypeVar("T")


class Call(Protocol):
    """Runs a function on a worker."""

    def __call__(self, function: Callable[..., T], /, *args: object) -> T: ...


def ship(model: Model, call: Call) -> Iterator[Path]:
    """Send each file that the worker behind `call` lacks, yielding it just before."""
    for folder, patterns in (
        (model.name, [*hub.METADATA, hub.WEIGHTS]),
        (model.adapter_path, hub.ADAPTER),
    ):
        if not folder or not Path(folder).is_absolute():
            continue
        files = {file.name: file for pattern in patterns for file in Path(folder).glob(pattern)}
        for name in call(lacking, model, folder, sorted(files)):
            yield files[name]
            size = files[name].stat().st_size
            with files[name].open("rb") as stream:
                for offset in range(0, size or 1, CHUNK):
                    call(receive, model, folder, name, offset, stream.read(CHUNK), size)


def localize(model: Model) -> Model:
    """The model as this worker finds it. The engine still checks its fingerprint."""
    return replace(
        model,
        name=_place(model, model.name),
        adapter_path=model.adapter_path and _place(model, model.adapter_path),
    )


def lacking(model: Model, folder: str, names: list[str]) -> list[str]:
    place = _place(model, folder)
    return [] if place == folder else [name for name in names if not Path(place, name).exists()]


def receive(model: Model, folder: str, name: str, offset: int, data: bytes, size: int) -> None:
    partial = Path(_place(model, folder), f".{name}.part")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("r+b" if offset else "wb") as stream:
        stream.seek(offset)
        stream.write(data)
    if offset + len(data) == size:
        partial.replace(partial.with_name(name))


def _place(model: Model, folder: str) -> str:
    if not Path(folder).is_absolute() or Path(folder).is_dir():
        return folder
    part = "model" if folder == model.name else "adapter"
    return str(cache_folder() / "models" / model.fingerprint[:16] / part)
