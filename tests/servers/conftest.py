from contextlib import closing

import pytest
import tenacity

from tests.servers.mock import MockServer


@pytest.fixture
def server(project, monkeypatch):
    """The project's model is on it, and retries do not wait."""
    monkeypatch.setattr("pipeline.servers.model.BACKOFF", tenacity.wait_none())
    with closing(MockServer()) as server:
        project.input(["a"])
        project.job(model=server.model)
        yield server


@pytest.fixture
def other_server():
    with closing(MockServer()) as server:
        yield server
