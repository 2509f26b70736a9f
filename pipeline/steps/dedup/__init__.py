"""The `dedup` step, and its four ways of comparing texts."""

from pipeline.steps.dedup.step import Dedup, dedup_step

__all__ = ["Dedup", "dedup_step"]
