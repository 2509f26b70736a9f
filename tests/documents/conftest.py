import pytest

from pipeline.documents import child, extractions


class _ThisProcess:
    is_busy = False

    def read(self, task, timeout):
        self.read_files.append(task.path.name)
        yield list(child.parts(task))

    def close(self):
        pass


@pytest.fixture
def extracted(monkeypatch):
    """The files that were extracted. That is done here, since a worker takes a second to start."""
    monkeypatch.setattr(extractions, "ReaderProcess", _ThisProcess)
    monkeypatch.setattr(_ThisProcess, "read_files", [], raising=False)
    return _ThisProcess.read_files
