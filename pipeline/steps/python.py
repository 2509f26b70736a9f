"""The `python` step."""

from __future__ import annotations

from pipeline.feedback.errors import JobError
from pipeline.job.job import Location
from pipeline.job.steps import PythonSpec
from pipeline.records import keys
from pipeline.records.invocations import Invocation
from pipeline.records.values import Columns
from pipeline.steps.base import Context, Coroutine, Failed, Step, result_of
from pipeline.steps.item import Item


class Python(Step):
    calls = True

    def __init__(self, context: Context, location: Location, name: str, spec: PythonSpec) -> None:
        super().__init__(context, location, name)
        self._code, found = self.load(spec.python, spec, "python")
        if not found["callable"]:
            raise JobError(f"{self.where('python')}: {spec.python} is not a function")
        version = self._code.version
        self._key = keys.RowKeys(keys.digest([version, *self.redone]) if self.redone else version)
        self.columns[name] = {}

    def apply(self, item: Item) -> Coroutine[None]:
        layers: list[Columns] = [
            item.input_columns,
            *(parent.added for parent in item.parents),
            dict(item.added),
        ]
        # Without the line number, so that a row that only moved keeps its result.
        key = self._key([*layers, item.variables | {"_meta": item.meta | {"source": None}}])
        row: list[Columns] = [*layers, item.variables]
        call = Invocation(key, self._code, row, item.block or 0, item.row_id)
        if (returned := (yield from result_of(call))).error is not None:
            raise Failed(returned.error)
        self.put(item, returned.value)
