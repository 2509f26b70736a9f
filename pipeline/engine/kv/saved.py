"""Prefixes on disk, in mlx-lm's prompt-cache format, with what is needed to trust them."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache
from safetensors import SafetensorError, safe_open

from pipeline.engine.model.specs import MlxLmCache
from pipeline.feedback.errors import Tell
from pipeline.records import Model
from pipeline.system.atomic import atomic_file
from pipeline.system.gpu_errors import raise_if_passing
from pipeline.system.permissions import make_private

FORMAT = "1"
_OURS = "prefix-*.safetensors"


def identity(model: Model, draft: Model | None = None) -> str:
    """Everything that the KV of given tokens depends on."""
    facts: dict[str, object] = {
        "weights": model.fingerprint or [model.name, model.adapter_path],
        "dtype": model.dtype,
        "max_kv_size": model.max_kv_size,
        "kv": model.kv_bits and [model.kv_bits, model.kv_group_size, model.quantized_kv_start],
        "draft": draft and (draft.fingerprint or draft.name),
    }
    return json.dumps({name: value for name, value in facts.items() if value}, sort_keys=True)


def write(
    path: Path, caches: list[MlxLmCache], tokens: Sequence[int], owner: str, **extra: str
) -> None:
    metadata = {
        "pipeline_format": FORMAT,
        "identity": owner,
        "tokens": json.dumps(list(tokens)),
        "checksum": _checksum(caches, tokens),
    }
    with atomic_file(path, durable=False) as file:  # the checksum finds one that a crash cut
        save_prompt_cache(file, caches, metadata | extra)


def _checksum(caches: list[MlxLmCache], tokens: Sequence[int]) -> str:
    total = zlib.crc32(json.dumps(list(tokens)).encode())
    for leaf in dict(tree_flatten([cache.state for cache in caches])).values():
        if isinstance(leaf, mx.array):
            total = zlib.crc32(repr(tuple(leaf.shape)).encode(), total)
            if leaf.size:
                total = zlib.crc32(np.array(leaf.flatten().view(mx.uint8), copy=False).data, total)
        else:
            total = zlib.crc32(repr(leaf).encode(), total)
    return f"{total:08x}"


class SavedPrefixes:
    """A folder that this class fills and bounds, and files of the user's that it only reads."""

    def __init__(
        self, owner: str, folder: str | None, limit: int, files: Sequence[str], warn: Tell
    ) -> None:
        self._owner = owner
        self._limit = limit
        self._warn = warn
        self._folder = Path(folder) if folder else None
        self._files = [Path(file) for file in files]

    def index(self) -> Iterator[tuple[list[int], Path]]:
        paths = list(self._files)
        if self._folder:
            paths += self._folder.glob(_OURS)
        for path in paths:
            try:
                yield self._tokens(path), path
            except ValueError as error:
                if path in self._files:  # the folder also holds the job's other models' prefixes
                    self._warn(f"The prompt cache {path} is not used: {error}.")

    def _tokens(self, path: Path) -> list[int]:
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
        except (OSError, SafetensorError) as error:
            raise ValueError("it is missing or damaged") from error
        # mlx-lm puts "0." before each of our keys.
        if metadata.get("0.pipeline_format") != FORMAT:
            raise ValueError("this release's `pipeline cache` did not write it")
        if metadata.get("0.identity") != self._owner:
            raise ValueError("it is from another model, adapter or KV setting")
        return [int(token) for token in json.loads(metadata.get("0.tokens", ""))]

    def load(self, path: Path) -> list[MlxLmCache] | None:
        try:
            caches, metadata = load_prompt_cache(str(path), return_metadata=True)
            intact = metadata["checksum"] == _checksum(caches, self._tokens(path))
        except Exception as error:  # damage can surface as nearly any error
            raise_if_passing(error)
            intact = False
        if not intact and path.exists():
            self._warn(f"The prompt cache {path} is not used: it is damaged.")
        if path not in self._files:
            with contextlib.suppress(OSError):
                if intact:
                    os.utime(path)  # so that it is the last to be replaced
                else:
                    path.unlink()
        return caches if intact else None

    @property
    def writable(self) -> bool:
        return self._folder is not None

    def save(self, caches: list[MlxLmCache], tokens: Sequence[int]) -> Path | None:
        """Keep a prefix, in place of those used longest ago."""
        header_bytes = 8 * len(tokens) + (1 << 15)
        free_bytes = self._limit - sum(cache.nbytes for cache in caches) - header_bytes
        if self._folder is None or free_bytes < 0:
            return None
        name = hashlib.sha256(f"{self._owner}{list(tokens)}".encode()).hexdigest()[:32]
        path = self._folder / _OURS.replace("*", name)
        try:
            make_private(self._folder)
            # The pattern also finds the partial files that a kill has left.
            for old in sorted(self._folder.glob(f"*{_OURS}*"), key=os.path.getmtime, reverse=True):
                free_bytes -= old.stat().st_size
                if free_bytes < 0:
                    old.unlink()
            write(path, caches, tokens, self._owner)
        except (OSError, RuntimeError) as error:
            raise_if_passing(error)
            self._warn(f"Prefixes are no longer saved in {self._folder}: {error}")
            self._folder = None
            return None
        return path
