"""A worker holds an engine for a run: in a supervised child process, or on a cluster's machines.

`base.py` has the interface, and `messages.py` what passes through it.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pipeline.records import EngineSettings
from pipeline.system import extras
from pipeline.workers.base import Worker
from pipeline.workers.inline import InlineWorker, load_engine
from pipeline.workers.messages import Event, Notice, Ready, Restart, Save, Saved, Submit, Withdraw

if TYPE_CHECKING:
    from pipeline.job import Cluster

__all__ = [
    "Event",
    "Notice",
    "Ready",
    "Restart",
    "Save",
    "Saved",
    "Submit",
    "Withdraw",
    "Worker",
    "start_worker",
]


def start_worker(settings: EngineSettings, cluster: Cluster | None = None) -> Worker:
    """Begin to load the model, and return without waiting for it."""
    if cluster:
        extras.require("cluster", "distributed", "run.cluster")
        from pipeline.workers.cluster.coordinator import Coordinator

        return Coordinator(settings, cluster)
    if os.environ.get("_PIPELINE_INLINE"):
        return InlineWorker(load_engine(settings))
    from pipeline.workers.supervisor import Supervisor

    return Supervisor(settings)
