"""Where the engine runs: a supervised child process, or the machines of a Dask cluster."""

from pipeline.records import EngineSettings
from pipeline.workers.base import Cluster, Event, Notice, Ready, Restart, Tls, Worker
from pipeline.workers.inline import InlineWorker

__all__ = ["Cluster", "Event", "Notice", "Ready", "Restart", "Tls", "Worker", "start_worker"]


def start_worker(settings: EngineSettings, cluster: Cluster | None = None) -> Worker:
    """Begin to load the model, and return without waiting for it."""
    return InlineWorker(settings)
