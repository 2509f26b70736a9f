import os

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A home whose name needs quoting everywhere."""
    folder = tmp_path / 'my "home" it\'s 100% $HOME \\ é'
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """Puts a script in a system command's place, and returns the file of its calls."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def stub(name, body=""):
        (folder / name).write_text(f'#!/bin/sh\necho "$*" >>"$0.calls"\n{body}\n')
        (folder / name).chmod(0o755)
        return folder / f"{name}.calls"

    return stub
