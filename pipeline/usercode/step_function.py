"""A `python` step's function, as it is called: with its options, and perhaps as a generator.

A generator cannot be stored, so each stretch between two of its `yield`s is a call of its own. The
generator is kept here meanwhile. Where it is gone, as after a restart, it is run again from the top
and given the answers that it had.
"""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_type_hints

from pipeline.records.calls import Arguments, Asked
from pipeline.records.values import Columns, Value
from pipeline.usercode.asking import Ask
from pipeline.usercode.row_copy import copy_of

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MOST_WAITING = 8192  # generators; the oldest is dropped, since it can be run again


@dataclass(slots=True)
class Running:
    """A generator that waits for an answer, and the row that it was given."""

    generator: Generator[object, Value, object]
    row: Columns


class StepFunction:
    def __init__(self, function: Callable[..., object], reference: str) -> None:
        self._function = function
        self._reference = reference
        self._adapters: dict[str, TypeAdapter[object] | None] = {}  # by option
        self._waiting: dict[str, Running] = {}  # by the key of the call that left it so
        self.is_generator = inspect.isgeneratorfunction(inspect.unwrap(function))

    def check(self, options: Columns) -> None:
        """Raises `ValueError` if the function could not be called with a row and these."""
        try:
            signature = inspect.signature(self._function)
        except (TypeError, ValueError):  # some builtins have none
            return
        parameters = list(signature.parameters.values())
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        known = [each.name for each in parameters[1:]]
        for name in options:
            if name not in known and not takes_any:
                others = f"it takes {', '.join(known)}" if known else "it takes only the row"
                raise ValueError(f"has no option {name}; {others}")
        try:
            signature.bind({}, **options)
        except TypeError as error:
            raise ValueError(f"cannot be called with a row and its options: {error}") from None
        self._typed(options)

    def call(self, row: Columns, arguments: Arguments) -> tuple[object, Columns]:
        """What it returns, or else an `Asked`. With that, the row that it has been reading."""
        if not self.is_generator:
            return self._function(row, **self._typed(arguments["options"])), row
        history = arguments["history"]
        running = self._waiting.pop(arguments["after"], None)
        try:
            if running:
                number = len(history)
                asked = self._send(running, history[-1][1], number)
            else:
                running = Running(self._start(row, arguments["options"]), row)
                asked = self._replay(running, history)
        except StopIteration as stop:
            assert running
            return stop.value, running.row
        self._waiting[arguments["key"]] = running
        if len(self._waiting) > MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]
        return asked, running.row

    def _start(self, row: Columns, options: Columns) -> Generator[object, Value, object]:
        generator = self._function(row, **self._typed(options))
        assert isinstance(generator, Generator)
        return generator

    def _replay(self, running: Running, history: list[tuple[str, Value]]) -> Asked:
        """A function that draws at random may ask something else this time. It goes on from there,
        so that it is never given the answer to another question."""
        asked = self._send(running, None, 0)
        for number, (digest, answer) in enumerate(history, 1):
            if asked.digest != digest:
                break
            asked = self._send(running, answer, number)
        return asked

    def _send(self, running: Running, answer: Value, number: int) -> Asked:
        yielded = running.generator.send(copy_of({"": answer})[""])
        is_list = isinstance(yielded, list | tuple)
        asks = []
        for each in yielded if isinstance(yielded, list | tuple) else [yielded]:
            if not isinstance(each, Ask):
                kind = type(each).__name__
                raise TypeError(f"yield a pipeline.Ask or a list of them, not a {kind}")
            asks.append(json.dumps(each.keys, allow_nan=False, default=self._reference_to))
        digest = hashlib.blake2b(json.dumps([asks, is_list]).encode(), digest_size=8).hexdigest()
        return Asked(asks, is_list, number, digest)

    def _reference_to(self, code: object) -> str:
        """A tool or a pydantic class, as a job would name it."""
        name = getattr(code, "__qualname__", "<")
        if not callable(code) or "<" in name:
            raise TypeError(
                f"an Ask holds JSON, and a module's functions and classes: {code!r:.80}"
            )
        is_own = code.__module__ == self._function.__module__
        return f"{self._reference.partition(':')[0] if is_own else code.__module__}:{name}"

    def _typed(self, options: Columns) -> dict[str, object]:
        """Each as its hint has it, such as a `Path` or a pydantic class. Raises `ValueError`."""
        if not options:
            return {}
        from pydantic import ValidationError  # slow to import

        typed: dict[str, object] = {}
        for name, value in copy_of(options).items():
            adapter = self._adapter(name)
            try:
                typed[name] = adapter.validate_python(value) if adapter else value
            except ValidationError as error:
                wanted = error.errors()[0]["msg"].removeprefix("Input ").partition(", unable")[0]
                raise ValueError(f"option {name}: {wanted} (got {value!r:.60})") from None
        return typed

    def _adapter(self, name: str) -> TypeAdapter[object] | None:
        from pydantic import TypeAdapter

        if name not in self._adapters:
            try:
                hint = get_type_hints(self._function, include_extras=True)[name]
                self._adapters[name] = TypeAdapter(hint)
            except Exception:  # it has no hint, or none that pydantic can check
                self._adapters[name] = None
        return self._adapters[name]
