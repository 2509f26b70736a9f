"""One Arrow type for all the values of a column, found before any of them is written.

Arrow's own inference raises on mixed values or converts them silently. Here every column has an
answer, since what has no common type is written as text.
"""

from __future__ import annotations

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any

import pyarrow as pa

from pipeline.records.values import Value, plain, to_json

MAX_FIELDS = 1000  # an object with more keys than this is a mapping of data, not a record
MAX_DEPTH = 24  # parquet readers refuse deep schemas, and a list counts twice

_SCALARS = {
    str: pa.string(),
    bool: pa.bool_(),
    float: pa.float64(),
    bytes: pa.binary(),
    date: pa.date32(),
    time: pa.time64("us"),
    timedelta: pa.duration("us"),
}
_JSON_TYPES = {name: name for name in ("null", "bool", "int64", "uint64")} | {"double": "float64"}
_SCHEMA_TYPES: dict[str, Value] = {"string": "", "integer": 0, "number": 0.0, "boolean": False}


class Column:
    """What has been seen in one column, or in one field or list item of it."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type | pa.DataType] = set()
        self._low = self._high = 0
        self._scale = self._digits = 0
        self._fields: dict[str, Column] = {}
        self._item: Column | None = None

    def see(self, values: list[Value]) -> None:
        classes: set[type] = set(map(type, values))
        for kind in classes - {type(None)}:
            same: list[Any] = (
                values if len(classes) == 1 else [v for v in values if type(v) is kind]
            )
            if kind is int:
                self._kinds.add(int)
                self._low, self._high = min(self._low, *same), max(self._high, *same)
            elif kind is Decimal and all(value.is_finite() for value in same):
                self._kinds.add(Decimal)
                self._scale = max(self._scale, *(-value.as_tuple().exponent for value in same))
                self._digits = max(self._digits, *(value.adjusted() + 1 for value in same))
            elif issubclass(kind, datetime):
                unit = "us" if kind is datetime else "ns"
                zones = {"UTC" if value.tzinfo else None for value in same}
                self._kinds.update(pa.timestamp(unit, zone) for zone in zones)
            elif kind in (list, tuple) and self._depth < MAX_DEPTH:
                self._kinds.add(list)
                self._item = self._item or Column(self._depth + 1)
                self._item.see(list(chain.from_iterable(same)))
            elif kind is dict and self._depth < MAX_DEPTH:
                self._see_objects(same)
            else:
                self._kinds.add(_SCALARS.get(kind, object))

    def expect(self, schema: object) -> None:
        """Take the types that a JSON Schema promises, so that null or [] alone has a type too."""
        self.see([_example(schema, schema, MAX_DEPTH, set())])

    @property
    def type(self) -> pa.DataType:
        return self._common_type() or pa.string()

    @property
    def mixed(self) -> bool:
        """Whether some values, here or further in, have to become text."""
        inner = [*self._fields.values(), *filter(None, [self._item])]
        return self._common_type() is None or any(column.mixed for column in inner)

    def feature(self) -> dict[str, Value]:
        """The type of these values as JSON, in the notation of a dataset card."""
        kind = self._common_type()
        if kind is None:
            return {"dtype": "json"}
        if self._item:
            return {"list": self._item.feature()}
        if self._fields:
            return {"struct": [{"name": k, **each.feature()} for k, each in self._fields.items()]}
        return {"dtype": _JSON_TYPES.get(str(kind), "string")}

    def array(self, values: list[Value]) -> pa.Array:
        kind = self.type
        try:
            if not self.mixed:
                return pa.array(values, kind)
        except UnicodeEncodeError:
            pass
        return pa.array([_fitted(value, kind) for value in values], kind)

    def _see_objects(self, objects: list[dict[str, Value]]) -> None:
        self._kinds.add(dict)
        keys = dict.fromkeys(chain(self._fields, *objects))
        if len(keys) > MAX_FIELDS or not all(isinstance(key, str) for key in keys):
            self._kinds.add(object)
        for key in () if object in self._kinds else keys:
            if key not in self._fields:
                self._fields[key] = Column(self._depth + 1)
            self._fields[key].see([each.get(key) for each in objects])

    def _common_type(self) -> pa.DataType | None:
        kinds = self._kinds
        if not kinds:
            return pa.null()
        if kinds == {int, pa.float64()}:
            return pa.float64() if max(-self._low, self._high) <= 2**53 else None
        if kinds == {int}:
            if self._low >= -(2**63) and self._high < 2**63:
                return pa.int64()
            return pa.uint64() if self._low >= 0 and self._high < 2**64 else None
        if kinds == {Decimal}:
            return pa.decimal128(38, self._scale) if self._digits + self._scale <= 38 else None
        if kinds == {list} and self._item:
            return pa.list_(self._item.type)
        if kinds == {dict} and self._fields:  # parquet has no empty struct
            return pa.struct({key: column.type for key, column in self._fields.items()})
        kind = next(iter(kinds))
        return kind if len(kinds) == 1 and isinstance(kind, pa.DataType) else None


def _fitted(value: Value, kind: pa.DataType) -> Value:
    if value is None:
        return None
    if pa.types.is_string(kind):
        text = value if isinstance(value := plain(value), str) else to_json(value)
        return text.encode(errors="replace")
    if pa.types.is_list(kind) and isinstance(value, list | tuple):
        return [_fitted(item, kind.value_type) for item in value]
    if pa.types.is_struct(kind) and isinstance(value, dict):
        return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
    return value


def _example(schema: object, root: object, depth: int, open_references: set[str]) -> Value:
    """A value with every field that the schema names, or None where its type is not settled."""
    if not isinstance(schema, dict) or not depth:
        return None
    if isinstance(reference := schema.get("$ref"), str):
        if reference in open_references:
            return None
        target = root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        return _example(target, root, depth - 1, open_references | {reference})
    kind = schema.get("type")
    options = schema.get("anyOf") or schema.get("oneOf")
    if options or isinstance(kind, list):
        options = options or [{**schema, "type": each} for each in kind or ()]
        options = [option for option in options if option != {**option, "type": "null"}]
        return _example(options[0], root, depth - 1, open_references) if len(options) == 1 else None
    if properties := schema.get("properties"):
        return {k: _example(v, root, depth - 1, open_references) for k, v in properties.items()}
    if kind == "array":
        return [_example(schema.get("items"), root, depth - 1, open_references)]
    return _SCHEMA_TYPES.get(kind or "")
