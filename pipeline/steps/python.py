"""The `python` step."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline.feedback.errors import JobError
from pipeline.job.job import Location
from pipeline.job.steps import PythonSpec
from pipeline.records import keys
from pipeline.records.calls import Invocation, Returned
from pipeline.records.values import Columns, Value
from pipeline.steps.base import Context, Coroutine, Failed, Step, result_of
from pipeline.steps.item import Cuts, Item, Place
from pipeline.store.redos import Redo


class Python(Step):
    calls = True

    def __init__(self, context: Context, location: Location, name: str, spec: PythonSpec) -> None:
        super().__init__(context, location, name)
        self._code, found = self.load(spec.python, spec, "python")
        if not found["callable"]:
            raise JobError(f"{self.where('python')}: {spec.python} is not a function")
        self._names = set(found.get("origin_words", ()))
        self._row_keys: dict[Redo | None, keys.RowKeys] = {}
        self.columns[name] = {}

    def apply(self, item: Item) -> Coroutine[None]:
        layers: list[Columns] = [
            item.input_columns,
            *(parent.added for parent in item.parents),
            dict(item.added),
        ]
        metas = [self._in_key(item)]
        if "input" in item.meta and "input" not in metas[0]:  # format 2 had it in every key
            metas.append(item.meta | {"id": metas[0]["id"], "source": None})

        def keys_under(redo: Redo | None) -> list[str]:
            hashed = self._keys_under(redo)
            return [hashed([*layers, item.variables | {"_meta": each}]) for each in metas]

        key, *former = keys_under(self.redo_of(item, None, keys_under))
        row: list[Columns] = [*layers, item.variables]
        call = Invocation(
            key, self._code, row, item.block or 0, item.row_name, bool(item.cuts), tuple(former)
        )
        if (returned := (yield from result_of(call))).error is not None:
            raise Failed(returned.error)
        self.put(item, returned.value, _cuts(item, returned))

    def _in_key(self, item: Item) -> Columns:
        """`_meta` without what the function does not name of the row's origin, so that a row that
        only moved keeps its result."""
        names = self._names
        meta = item.meta | {"source": None}
        if "id" not in names:
            meta["id"] = item.name
        if "source" in names:
            reads_file_only = "file" in names and "line" not in names
            meta["source"] = item.file if reads_file_only else item.meta["source"]
        if "input" not in names:
            meta.pop("input", None)
        return meta

    def _keys_under(self, redo: Redo | None) -> keys.RowKeys:
        if redo not in self._row_keys:
            version = self._code.version
            if redo:
                version = keys.digest([version, *redo.salt])
            self._row_keys[redo] = keys.RowKeys(version)
        return self._row_keys[redo]


def _cuts(item: Item, returned: Returned) -> Cuts:
    """Text in a result may come from any column that was read. A score is only about them."""
    for (column, *_), reason in item.cuts.items():
        if returned.reads is None or column in returned.reads:
            return dict.fromkeys(_texts(returned.value), reason)
    return {}


def _texts(value: Value, place: Place = ()) -> Iterator[Place]:
    if isinstance(value, str):
        yield place
    elif isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(inner, (*place, key))
