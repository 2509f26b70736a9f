"""One Arrow type for all the values of a column, found before any of them is written.

Arrow's own inference raises on mixed values or converts them silently. Here every column has an
answer, since what has no common type is written as text. Messages and tools that a struct would
change are JSON instead, because a chat template prints every field that it is given.
"""

from __future__ import annotations

from collections import defaultdict
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import cast

import pyarrow as pa

from pipeline.images.embedded import data_url
from pipeline.images.files import bytes_of
from pipeline.images.held import with_images
from pipeline.outputs.lines import DatasetInfo
from pipeline.records import Image
from pipeline.records.values import Columns, Value, plain, to_json

MAX_FIELDS = 1000  # an object with more keys than this is a mapping of data, not a record
MAX_DEPTH = 24  # parquet readers refuse deep schemas, and a list counts twice

_BATCH_BYTES = 2**20  # of the lines whose types are seen at once
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})  # as `datasets` stores one
_SCALARS = {
    Image: _IMAGE,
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
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"})
_FUNCTION_KEYS = ({"type", "function"}, {"name", "parameters"}, {"name", "arguments"})


class Column:
    """What has been seen in one column, or in one field or list item of it."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._kinds: set[type | pa.DataType] = set()
        self._low = self._high = 0
        self._scale = self._digits = 0
        self._fields: dict[str, Column] = {}
        self._item: Column | None = None
        self._keys: tuple[str, ...] | None = None  # of the first object
        self._keys_differ = self._orders_differ = False
        self._has_messages = self._has_functions = False

    def see(self, values: list[Value]) -> None:
        classes: set[type] = set(map(type, values))
        for kind in classes - {type(None)}:
            same = values if len(classes) == 1 else [v for v in values if type(v) is kind]
            if kind is int:
                self._kinds.add(int)
                numbers = cast(list[int], same)
                self._low = min(self._low, *numbers)
                self._high = max(self._high, *numbers)
            elif kind is Decimal:
                self._see_decimals(cast(list[Decimal], same))
            elif issubclass(kind, datetime):
                unit = "us" if kind is datetime else "ns"
                zones = {"UTC" if value.tzinfo else None for value in cast(list[datetime], same)}
                self._kinds.update(pa.timestamp(unit, zone) for zone in zones)
            elif kind in (list, tuple) and self._depth < MAX_DEPTH:
                self._kinds.add(list)
                self._item = self._item or Column(self._depth + 1)
                self._item.see(list(chain.from_iterable(cast(list[list[Value]], same))))
            elif kind is dict and self._depth < MAX_DEPTH:
                self._see_objects(cast(list[Columns], same))
            else:
                self._kinds.add(_SCALARS.get(kind, object))

    def expect(self, schema: object) -> None:
        """Take the types that a JSON Schema promises, so that null or [] alone has a type too."""
        self.see([_example(schema, schema, MAX_DEPTH, set())])

    @property
    def type(self) -> pa.DataType:
        return pa.json_() if self._is_json else self._common_type() or pa.string()

    @property
    def mixed(self) -> bool:
        """Whether some values, here or further in, have to become text."""
        if self._is_json:
            return False
        return self._common_type() is None or any(column.mixed for column in self._inner)

    @property
    def has_images(self) -> bool:
        return _IMAGE in self._kinds or any(column.has_images for column in self._inner)

    def feature(self) -> dict[str, Value]:
        """The type of these values as JSON, in the notation of a dataset card."""
        kind = self._common_type()
        if kind is None or self._is_json:
            return {"dtype": "json"}
        if self._item:
            return {"list": self._item.feature()}
        if self._fields:
            return {"struct": [{"name": k, **each.feature()} for k, each in self._fields.items()]}
        return {"dtype": _JSON_TYPES.get(str(kind), "string")}

    def array(self, values: list[Value]) -> pa.Array:
        kind = self.type
        storage = _storage(kind)
        fitted = partial(_fitted, kind=kind, embeds=self.has_images)
        if storage != kind:  # Arrow builds no nested extension type directly
            return pa.array(list(map(fitted, values)), storage).cast(kind)
        try:
            if not self.mixed and not self.has_images:
                return pa.array(values, kind)
        except UnicodeEncodeError:
            pass
        return pa.array(list(map(fitted, values)), kind)

    @property
    def _inner(self) -> list[Column]:
        return [*self._fields.values(), *filter(None, [self._item])]

    @property
    def _is_json(self) -> bool:
        if self._has_functions:
            return not self._is_exact
        if not self._has_messages:
            return False
        return self._keys_differ or not all(column._is_exact for column in self._inner)

    @property
    def _is_exact(self) -> bool:
        """Whether Arrow gives back every value as it was, down to the order of its keys."""
        is_one_kind = len(self._kinds) <= 1 and self._common_type() is not None
        return is_one_kind and not self._orders_differ and all(c._is_exact for c in self._inner)

    def _see_decimals(self, numbers: list[Decimal]) -> None:
        if not all(number.is_finite() for number in numbers):
            self._kinds.add(object)
            return
        self._kinds.add(Decimal)
        self._scale = max(self._scale, *(-int(each.as_tuple().exponent) for each in numbers))
        self._digits = max(self._digits, *(each.adjusted() + 1 for each in numbers))

    def _see_objects(self, objects: list[Columns]) -> None:
        self._kinds.add(dict)
        for order in set(map(tuple, objects)):
            self._keys = order if self._keys is None else self._keys
            self._orders_differ |= order != self._keys
            names = set(order)
            self._keys_differ |= names != set(self._keys)
            self._has_messages |= any(names >= each for each in _MESSAGE_KEYS)
            self._has_functions |= any(names >= each for each in _FUNCTION_KEYS)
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
        if kinds == {_IMAGE, dict} and self._fields.keys() == {"bytes", "path"}:
            return _IMAGE  # a cell that could not be read as one stays as it came
        if kinds == {dict} and self._fields:  # parquet has no empty struct
            return pa.struct({key: column.type for key, column in self._fields.items()})
        kind = next(iter(kinds))
        return kind if len(kinds) == 1 and isinstance(kind, pa.DataType) else None


class TableBuilder:
    """The output's columns. One keeps the input's type for as long as its values fit that."""

    def __init__(self, info: DatasetInfo) -> None:
        self._schemas = info.step_schemas
        self._declared = {name: kind for name, kind in info.input_types.items() if name != "_meta"}
        self._columns: dict[str, Column] = defaultdict(Column)

    def see(self, rows: list[Columns]) -> None:
        for name in dict.fromkeys(name for row in rows for name in row):
            if name not in self._columns:
                self._columns[name].expect(self._schemas.get(name))
            cells = [row.get(name) for row in rows]
            self._columns[name].see(cells)
            if name in self._declared and self._as_declared(name, cells) is None:
                del self._declared[name]

    def batch(self, rows: list[Columns]) -> pa.Table:
        arrays = {}
        for name in sorted(self._columns, key=lambda name: name == "_meta"):
            cells = [row.get(name) for row in rows]
            if name in self._declared:
                arrays[name] = self._as_declared(name, cells)
            else:
                arrays[name] = self._columns[name].array(cells)
        table = pa.table(arrays)
        with_pixels = [name for name, column in self._columns.items() if column.has_images]
        return _with_image_features(table, with_pixels) if with_pixels else table

    def mixed(self) -> list[str]:
        return [
            n for n, column in self._columns.items() if n not in self._declared and column.mixed
        ]

    def _as_declared(self, name: str, cells: list[Value]) -> pa.Array | None:
        try:
            array = pa.array(cells, self._declared[name])
        except (pa.ArrowException, ValueError, TypeError, OverflowError):
            return None
        return array if array.type == self._declared[name] else None


class Features:
    """The column types of a JSONL dataset, for its card.

    Without them `datasets` guesses from the first rows, and fails on a column that appears later.
    """

    def __init__(self) -> None:
        self._columns: dict[str, Column] = defaultdict(Column)
        self._rows: list[Columns] = []
        self._size = 0

    def add(self, row: Columns, size: int) -> None:
        self._rows.append(row)
        self._size += size
        if self._size >= _BATCH_BYTES:
            self._see()

    def declared(self) -> list[dict[str, Value]]:
        self._see()
        return [{"name": name, **column.feature()} for name, column in self._columns.items()]

    def _see(self) -> None:
        for name in dict.fromkeys(name for row in self._rows for name in row):
            self._columns[name].see([row.get(name) for row in self._rows])
        self._rows = []
        self._size = 0


def _with_image_features(table: pa.Table, names: list[str]) -> pa.Table:
    """Only a note in the schema tells `datasets` that a struct of bytes is an image."""
    import datasets

    def feature(kind: pa.DataType) -> object:
        if kind == _IMAGE:
            return datasets.Image()
        if pa.types.is_list(kind):
            return datasets.List(feature(kind.value_type))
        if pa.types.is_struct(kind):
            return {field.name: feature(field.type) for field in kind}
        return datasets.features.features.generate_from_arrow_type(kind)

    features = datasets.Features({name: feature(table.schema.field(name).type) for name in names})
    return table.replace_schema_metadata(features.arrow_schema.metadata)


def _data_url(image: Image) -> str:
    return data_url(bytes_of(image))


def _storage(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_storage(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _storage(field.type) for field in kind})
    return pa.string() if isinstance(kind, pa.JsonType) else kind


def _fitted(value: Value, kind: pa.DataType, embeds: bool) -> Value:
    """`embeds` says whether its column has any images, which JSON can hold only as URLs."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return to_json(with_images(value, _data_url) if embeds else value)
    if isinstance(value, Image) and kind == _IMAGE:
        return {"bytes": bytes_of(value), "path": value.name}
    if pa.types.is_string(kind):
        value = plain(value)
        text = value if isinstance(value, str) else to_json(value)
        return text.encode(errors="replace")
    if pa.types.is_list(kind) and isinstance(value, list | tuple):
        return [_fitted(item, kind.value_type, embeds) for item in value]
    if pa.types.is_struct(kind) and isinstance(value, dict):
        return {each.name: _fitted(value.get(each.name), each.type, embeds) for each in kind}
    return value


def _example(schema: object, root: object, depth: int, open_references: set[str]) -> Value:
    """A value with every field that the schema names, or None where its type is not settled."""
    if not isinstance(schema, dict) or not depth:
        return None
    reference = schema.get("$ref")
    if isinstance(reference, str):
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
    properties = schema.get("properties")
    if properties:
        return {k: _example(v, root, depth - 1, open_references) for k, v in properties.items()}
    if kind == "array":
        return [_example(schema.get("items"), root, depth - 1, open_references)]
    return _SCHEMA_TYPES.get(kind or "")
