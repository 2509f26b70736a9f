import pytest
from tenacity import wait_none

from pipeline.workers import start_worker, supervisor
from tests.fakes import ENGINE
from tests.workers.helpers import settings


@pytest.fixture(autouse=True)
def log(monkeypatch, tmp_path):
    """Puts the fake engine behind the real boundary, and gives its log."""
    monkeypatch.setenv("_PIPELINE_ENGINE", ENGINE)
    monkeypatch.delenv("_PIPELINE_INLINE", raising=False)
    monkeypatch.setenv("FAKE_LOG", str(tmp_path / "engine.log"))
    return tmp_path / "engine.log"


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(supervisor, "BACKOFF", wait_none())
    monkeypatch.setattr(supervisor, "GPU_BACKOFF", wait_none())
    workers = []

    def start(**options):
        workers.append(start_worker(settings(**options)))
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()
