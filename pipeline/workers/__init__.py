"""Where the engine runs: a supervised child process, or the machines of a Dask cluster."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pipeline.records import EngineSettings
from pipeline.workers.base import Event, Notice, Ready, Restart, Worker

if TYPE_CHECKING:
    from pipeline.job import Cluster

__all__ = ["Event", "Notice", "Ready", "Restart", "Worker", "start_worker"]


def start_worker(settings: EngineSettings, cluster: Cluster | None = None) -> Worker:
    """Begin to load the model, and return without waiting for it."""
    if os.environ.get("_PIPELINE_INLINE"):
        from pipeline.workers.inline import InlineWorker

        return InlineWorker(settings)
    from pipeline.workers.supervisor import Supervisor

    return Supervisor(settings)
