"""Gets the result of a step's call: from the store, or else from the model or the user's code."""

from pipeline.executor.executor import CallBackend, Delivery, Executor

__all__ = ["CallBackend", "Delivery", "Executor"]
