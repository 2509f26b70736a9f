"""Gets the result of a step's call: from the store, or else from the model or the user's code."""

from pipeline.executor.executor import Backend, Delivery, Executor

__all__ = ["Backend", "Delivery", "Executor"]
