"""Gets the result of a step's call: from the store, or else from a model or the user's code."""

from pipeline.executor.executor import CallBackend, Delivery, Executor, Served, kind_of

__all__ = ["CallBackend", "Delivery", "Executor", "Served", "kind_of"]
