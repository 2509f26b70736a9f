import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import WeakFileLock
from tenacity import wait_none

from pipeline.feedback.errors import JobError, RunError
from pipeline.records import Model
from pipeline.system import hub
from tests.fakes import fake_model

SMOL = Model("HuggingFaceTB/SmolLM2-135M-Instruct")


def http_error(status):
    error = OSError(f"status {status}")
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.fixture
def flaky_hub(monkeypatch, tmp_path):
    """A Hub that raises each error in the list once, and then gives a model."""
    errors = []

    def snapshot_download(*_, local_files_only, **__):
        if local_files_only:
            raise FileNotFoundError
        if errors:
            raise errors.pop(0)
        return fake_model(tmp_path / ("c" * 40))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "RETRIES", hub.RETRIES.copy(wait=wait_none()))
    return errors


def test_a_download_is_tried_again(flaky_hub):
    flaky_hub += [ConnectionError(), http_error(503), http_error(429)]
    assert hub.pin(Model("owner/name")).revision == "c" * 40


@pytest.mark.parametrize(
    ("errors", "kind", "words"),
    [
        ([http_error(404)], JobError, "Check the name"),
        ([http_error(401)], JobError, "hf auth login"),
        ([OSError(errno.ENOSPC, "No space left on device")], RunError, "No space left"),
        ([ConnectionError("no route")] * 5, RunError, "could not be downloaded: no route"),
    ],
)
def test_a_lasting_failure_is_explained(flaky_hub, errors, kind, words):
    flaky_hub += errors
    with pytest.raises(kind, match=words):
        hub.folder(Model("owner/name"))


@pytest.mark.parametrize("names", [["tokenizer_config.json"], ["config.json"]])
def test_files_that_another_program_fetched_do_not_change_the_model(tmp_path, monkeypatch, names):
    whole = hub.pin(SMOL)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for name in names:
        huggingface_hub.hf_hub_download(SMOL.name, name, revision=whole.revision)
    assert hub.pin(replace(SMOL, revision=whole.revision)) == whole


def test_only_what_a_killed_download_left_is_deleted(flaky_hub, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    blobs, held = tmp_path / "models--a--b/blobs", tmp_path / ".locks/models--a--b/live.lock"
    for folder in (blobs, held.parent):
        folder.mkdir(parents=True)
    kept = {"whole", "resumable.incomplete", "live.0123abcd.incomplete"}
    for name in (*kept, "killed.0123abcd.incomplete"):
        (blobs / name).touch()
    with WeakFileLock(held):
        hub.folder(Model("a/b"))
    assert {file.name for file in blobs.iterdir()} == kept


def test_a_hub_model_is_the_same_listed_cached_offline_and_copied(tmp_path, monkeypatch):
    snapshot = hub.folder(SMOL)
    with monkeypatch.context() as patch:
        patch.setattr(hub, "_has_weights", lambda _: False)
        listed = hub.pin(SMOL)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub.pin(SMOL) == listed and hub.folder(listed) == snapshot
    assert hub.on_disk(listed) and hub.cached_bytes(listed) > 0
    copy = shutil.copytree(snapshot, tmp_path / "copy")
    assert hub.pin(Model(str(copy))).fingerprint == listed.fingerprint


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("model.safetensors", True),
        ("tokenizer_config.json", True),
        ("chat_template.jinja", True),
        ("adapter/adapters.safetensors", True),
        ("notes.txt", False),
        ("adapter/0000100_adapters.safetensors", False),
    ],
)
def test_the_fingerprint_follows_the_files_that_change_answers(tmp_path, name, matters):
    (tmp_path / "adapter").mkdir()
    for each in hub.ADAPTER:
        (tmp_path / "adapter" / each).write_text("{}")
    model = hub.pin(Model(fake_model(tmp_path), adapter_path=str(tmp_path / "adapter")))
    (tmp_path / name).write_text("changed")
    assert (hub.pin(model) != model) == matters
    if matters:
        with pytest.raises(JobError, match="not the weights"):
            hub.folder(model)


def test_what_is_not_a_model_is_named(tmp_path):
    model = Model(fake_model(tmp_path / "model"))
    with pytest.raises(JobError, match=r"adapter_config\.json cannot be read"):
        hub.pin(replace(model, adapter_path=str(tmp_path)))
    with pytest.raises(JobError, match="neither a folder nor a Hub id"):
        hub.pin(Model("a b/c/d"))
    for missing, words in (("model.safetensors", "GGUF"), ("config.json", "no config")):
        Path(model.name, missing).unlink()
        with pytest.raises(JobError, match=words):
            hub.pin(model)
    with pytest.raises(JobError, match="no model folder"):
        hub.pin(Model(str(tmp_path / "gone")))


@pytest.mark.parametrize(
    ("present", "listed", "whole"),
    [
        ("01", None, False),
        ("012", None, True),
        ("12", None, True),
        ("12", "012", False),
        ("12", "7", True),  # an index left over from before a conversion
    ],
)
def test_a_model_is_on_disk_with_all_its_shards(tmp_path, monkeypatch, present, listed, whole):
    name = "model-0000{}-of-00002.safetensors".format
    for number in present:
        (tmp_path / name(number)).touch()
    if listed:
        index = {"weight_map": {number: name(number) for number in listed}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    assert hub.on_disk(SMOL) == whole
