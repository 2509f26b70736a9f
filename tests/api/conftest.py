import functools

import pytest

import pipeline


@pytest.fixture
def generate(project, monkeypatch):
    """`pipeline.generate` with the project's fake model, and a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    monkeypatch.chdir(project.folder)
    yield functools.partial(pipeline.generate, model="./model", quiet=True)
    pipeline.unload()
