"""Starts an engine on this machine."""

from __future__ import annotations

import os

from pipeline.records import EngineSettings
from pipeline.workers.base import LocalWorker, load_engine


def start_local(settings: EngineSettings) -> LocalWorker:
    if os.environ.get("_PIPELINE_INLINE"):
        from pipeline.workers.inline import InlineWorker

        return InlineWorker(load_engine(settings))
    from pipeline.workers.supervisor import Supervisor

    return Supervisor(settings)
