"""Finds a model's files, in a folder or on the Hugging Face Hub, and says which model they are."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from pipeline.feedback.errors import JobError, PipelineError, RunError
from pipeline.records import Model
from pipeline.system.folders import cache_folder

T = TypeVar("T")

WEIGHTS = "model*.safetensors"
# What mlx-lm downloads beside the weights, so that the two share one cache.
METADATA = ["*.json", "*.py", "*.txt", "*.jinja"]
METADATA += ["tokenizer.model", "tokenizer.jsonl", "*.tiktoken", "tiktoken.model"]
# The files that can change an answer. Notes kept in a model's folder do not make it another model.
IDENTITY = [
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer*",
    "*tiktoken*",
    "vocab.json",
    "merges.txt",
    "chat_template*",
]
ADAPTER = ["adapter_config.json", "adapters.safetensors"]
_EMBEDDER_SUFFIXES = (".json", ".txt", ".model", ".py", ".safetensors", ".bin")
RETRIES = Retrying(stop=stop_after_attempt(5), wait=wait_exponential(0.5, max=30), reraise=True)


def pin(model: Model) -> Model:
    """Resolve the revision to a commit and fill in the fingerprint, with no weights downloaded.

    A model that is on disk is taken as it is, without asking the Hub for a newer one.
    """
    if not _is_folder(model) and (cached := _cached(model, weights=False)):
        # Another program may have fetched only some files. Once the cache has the commit's
        # listing this needs no network, and with no network the files at hand have to do.
        with contextlib.suppress(Exception):
            _snapshot(replace(model, revision=cached.name), weights=False, offline=False)
    path = _find(model, weights=False)
    if _is_folder(model):
        return replace(model, revision=None, fingerprint=_fingerprint(model, path))
    model = replace(model, revision=path.name)
    return replace(model, fingerprint=_fingerprint(model, path))


def pin_embedder(model: Model) -> Model:
    """The same for a sentence-transformers model, which has its own files and loads them itself."""
    if not _is_folder(model):
        commit = (_cached(model, weights=False) or _download(model, weights=False)).name
        return replace(model, revision=commit, fingerprint=commit)
    if not (path := Path(model.name)).is_dir():
        raise JobError(f"There is no model folder at {path}.")
    files = sorted(file for file in path.rglob("[!.]*") if file.suffix in _EMBEDDER_SUFFIXES)
    digests = [(str(file.relative_to(path)), _digest(file)) for file in files]
    return replace(model, revision=None, fingerprint=_combined(digests))


def folder(model: Model, weights: bool = True) -> Path:
    """The folder that holds the model, downloaded if need be, and checked if it was pinned."""
    path = _find(model, weights)
    if weights and model.fingerprint and _fingerprint(model, path) != model.fingerprint:
        files = f"{path} and {model.adapter_path}" if model.adapter_path else path
        raise JobError(f"The files in {files} are not the weights that this job was started with.")
    return path


def on_disk(model: Model) -> bool:
    """Whether the model can be loaded with no download."""
    return _is_folder(model) or _cached(model, weights=True) is not None


def cached_bytes(model: Model) -> int:
    """How much of a Hub model is on disk, unfinished files included."""
    size = 0
    for blob in _repository(model).glob("blobs/*"):
        with contextlib.suppress(OSError):  # renamed as its download finished
            size += blob.stat().st_blocks * 512
    return size


def _repository(model: Model) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{model.name.replace('/', '--')}")


def _is_folder(model: Model) -> bool:
    return Path(model.name).is_absolute()


def _find(model: Model, weights: bool) -> Path:
    if _is_folder(model):
        path = Path(model.name)
        if not path.is_dir():
            raise JobError(f"There is no model folder at {path}.")
    else:
        path = _cached(model, weights) or _download(model, weights)
    if not (path / "config.json").is_file():
        raise JobError(f"{model.name} has no config.json, so it is not a model that MLX can load.")
    return path


def _snapshot(model: Model, weights: bool, offline: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    patterns = [*METADATA, WEIGHTS] if weights else METADATA
    return Path(
        snapshot_download(
            model.name, revision=model.revision, allow_patterns=patterns, local_files_only=offline
        )
    )


def _cached(model: Model, weights: bool) -> Path | None:
    try:
        path = _snapshot(model, weights, offline=True)
    except (OSError, ValueError):
        return None
    return path if not weights or _has_weights(path) else None


def _has_weights(path: Path) -> bool:
    """Whether every shard is there: an interrupted download leaves some."""
    names = {file.name for file in path.glob(WEIGHTS)}
    with contextlib.suppress(OSError, ValueError, LookupError):
        index = json.loads((path / "model.safetensors.index.json").read_bytes())
        if names & (listed := set(index["weight_map"].values())):  # or it is a stale copy
            return listed <= names
    shards = [found for name in names if (found := re.search(r"-(\d+)-of-(\d+)\.", name))]
    last = max((int(shard[2]) for shard in shards), default=0)  # gpt-oss has a shard 0 as well
    return bool(names) and {int(shard[1]) for shard in shards} >= set(range(1, last + 1))


def _download(model: Model, weights: bool) -> Path:
    _clear_abandoned(_repository(model))
    return _ask_hub(model, lambda: _snapshot(model, weights, offline=False))


def _clear_abandoned(repository: Path) -> None:
    """A killed download leaves gigabytes under a name that the Hub never takes up again."""
    for part in repository.glob("blobs/*.*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{part.name.split('.')[0]}.lock"
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):  # a live download holds it
            part.unlink()


def _ask_hub(model: Model, call: Callable[[], T]) -> T:
    try:
        return RETRIES.copy(retry=retry_if_exception(_is_transient))(call)
    except Exception as error:
        raise _explain(model, error) from error


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, which the Hub's client may have wrapped in another."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", _status(error.__cause__))


def _is_local(error: BaseException) -> bool:
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
    return isinstance(error, OSError) and error.errno in codes


def _is_transient(error: BaseException) -> bool:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE or _is_local(error) or isinstance(error, ValueError):
        return False
    status = _status(error)
    return isinstance(error, Exception) and (not status or status in (408, 429) or status >= 500)


def _explain(model: Model, error: Exception) -> PipelineError:
    from huggingface_hub import errors

    name = model.name
    if isinstance(error, errors.HFValidationError):
        return JobError(f"The model {name!r} is neither a folder nor a Hub id such as owner/name.")
    if isinstance(error, errors.RevisionNotFoundError):
        return JobError(f"The model {name} has no revision {model.revision!r}.")
    if isinstance(error, errors.GatedRepoError):
        return JobError(
            f"The model {name} is gated. Accept its terms on its Hub page, and run `hf auth login`."
        )
    if _status(error) in (401, 403, 404):
        at = f" at revision {model.revision!r}" if model.revision else ""
        return JobError(
            f"The model {name!r} is not a folder, and the Hugging Face Hub does not offer it{at}. "
            "Check the name; if the model is private, run `hf auth login`."
        )
    if _is_local(error):
        return RunError(f"The model {name} could not be saved: {error}.")
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return RunError(f"The model {name} is not on disk, and could not be downloaded: {cause}")


def _fingerprint(model: Model, path: Path) -> str:
    """A hash of the files' contents, so the same on the Hub, in its cache and in a copy."""
    if _is_folder(model) or _has_weights(path):
        digests = {file.name: _digest(file) for file in path.glob(WEIGHTS)}
    else:
        digests = _ask_hub(model, lambda: _listed_weights(model))
    if not digests:
        raise JobError(f"{model.name} has no {WEIGHTS} file. GGUF and .bin weights are not read.")
    patterns = [*IDENTITY, "*.py"] if model.trust_remote_code else IDENTITY
    for file in path.iterdir():
        if file.is_file() and _matches(file.name, patterns) and _matches(file.name, METADATA):
            digests[file.name] = _digest(file)
    if model.adapter_path:
        digests |= {f"adapter/{name}": _digest(Path(model.adapter_path, name)) for name in ADAPTER}
    return _combined(sorted(digests.items()))


def _combined(digests: list[tuple[str, str]]) -> str:
    """One hash of files' names and hashes."""
    listing = "".join(f"{digest} {name}\n" for name, digest in digests)
    return hashlib.sha256(listing.encode()).hexdigest()


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _listed_weights(model: Model) -> dict[str, str]:
    from huggingface_hub import RepoFile, hf_hub_download, list_repo_tree

    return {
        file.path: file.lfs.sha256
        if file.lfs
        else _digest(Path(hf_hub_download(model.name, file.path, revision=model.revision)))
        for file in list_repo_tree(model.name, revision=model.revision)
        if isinstance(file, RepoFile) and fnmatch(file.path, WEIGHTS)
    }


def _digest(file: Path) -> str:
    """A file's SHA-256. Weights take long to read, so theirs is remembered until they change."""
    if file.is_symlink() and re.fullmatch(r".*blobs/[0-9a-f]{64}", str(file.readlink())):
        return file.readlink().name  # the Hub's cache names a large file by its hash
    try:
        stat = file.stat()
        version = f"{stat.st_dev}-{stat.st_ino}-{stat.st_size}-{stat.st_ctime_ns}"
        memo = cache_folder() / "digests" / version
        with contextlib.suppress(OSError):
            if len(digest := memo.read_text()) == 64:
                return digest
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise JobError(f"The model's file {file} cannot be read: {error.strerror}.") from error
    if stat.st_size > 50 * 1024**2:
        with contextlib.suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest)
    return digest
