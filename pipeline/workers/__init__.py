"""Where the engine runs: a supervised child process, or the machines of a Dask cluster."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

from pipeline.feedback.errors import JobError
from pipeline.records import EngineSettings
from pipeline.workers.base import Worker
from pipeline.workers.local import start_local
from pipeline.workers.messages import Event, Notice, Ready, Restart, Saved

if TYPE_CHECKING:
    from pipeline.job import Cluster

__all__ = ["Event", "Notice", "Ready", "Restart", "Saved", "Worker", "start_worker"]


def start_worker(settings: EngineSettings, cluster: Cluster | None = None) -> Worker:
    """Begin to load the model, and return without waiting for it."""
    if cluster:
        if not find_spec("distributed"):
            raise JobError(
                "run.cluster needs Dask. Install this package's `cluster` extra, "
                "or run `pip install distributed`."
            )
        from pipeline.workers.cluster.coordinator import Coordinator

        return Coordinator(settings, cluster)
    return start_local(settings)
