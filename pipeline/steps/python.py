"""The `python` step, whose results are stored like answers until its module changes."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

from pipeline.feedback.errors import JobError
from pipeline.job import modules
from pipeline.job import steps as written
from pipeline.job.job import Location
from pipeline.records import keys, values
from pipeline.steps.base import Context, Failed, Pending, Step
from pipeline.steps.item import Item


class Python(Step):
    def __init__(
        self, context: Context, location: Location, name: str, spec: written.PythonSpec
    ) -> None:
        super().__init__(context, location, name)
        self._reference = spec.python
        self._version = modules.version(spec.python, context.job.folder)
        self.columns[name] = {}

    @cached_property
    def _function(self) -> Any:
        return modules.load(self._reference, self.context.job.folder, self.where("python"))

    def prepare(self) -> None:
        if not callable(self._function):
            raise JobError(f"{self.where('python')}: {self._reference} is not a function")

    def apply(self, item: Item) -> None:
        row = dict(item.columns)
        # Without the line number, so that a row that only moved keeps its result.
        key = keys.digest([self._version, row | {"_meta": item.meta | {"source": None}}])
        record = self.context.answers.get(key)
        if record is None or ("error" in record and self.context.retry_failed):
            if not self.context.calls_python:
                raise Pending
            record = self._call(values.loads(values.dumps(row)))  # a copy, which it may change
            self.context.answers.put([(key, record)])
        if "error" in record:
            raise Failed(record["error"])
        item.added[self.name] = record["value"]

    def _call(self, row: dict[str, Any]) -> dict[str, Any]:
        function = self._function
        try:
            result = function(row)
        except (Exception, SystemExit) as error:
            return {"error": modules.describe(error)}
        try:
            return {"value": json.loads(json.dumps(result, allow_nan=False, default=_as_json))}
        except (TypeError, ValueError, RecursionError) as error:
            return {"error": f"{self._reference} did not return JSON: {error}"}


def _as_json(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
