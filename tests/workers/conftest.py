import pytest

from tests.fakes import ENGINE


@pytest.fixture(autouse=True)
def log(monkeypatch, tmp_path):
    """Puts the fake engine behind the real boundary, and gives its log."""
    monkeypatch.setenv("_PIPELINE_ENGINE", ENGINE)
    monkeypatch.delenv("_PIPELINE_INLINE", raising=False)
    monkeypatch.setenv("FAKE_LOG", str(tmp_path / "engine.log"))
    return tmp_path / "engine.log"
