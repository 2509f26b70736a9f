"""What every step is."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from pipeline.job import Job
from pipeline.job import generation as written
from pipeline.job.job import Location
from pipeline.records import Answer, Model, Request
from pipeline.steps.item import Item
from pipeline.store import Answers, Status, Store
from pipeline.templates import Compiled, Expression, Template

C = TypeVar("C", bound=Compiled)
T = TypeVar("T")

# Work that yields each request whose answer is not stored, and is sent the answer.
Calling = Generator[Request, Answer, T]


class Ended(Exception):
    """Raised by a step for an item that goes no further, with the reason."""

    status: ClassVar[Status]


class Filtered(Ended):
    status = "filtered"


class Failed(Ended):
    status = "failed"


class Pending(Ended):
    """Its outcome cannot be known in this pass over the input."""

    status = "pending"


@dataclass(slots=True)
class Context:
    """What steps are built from. `answers` and `index` may be in different stores."""

    job: Job
    pin: Callable[[written.ModelSpec], Model]
    answers: Answers
    index: Store
    retry_failed: bool = False
    calls_python: bool = True
    # Hears of each answer, stored ones too, with the name of its step.
    on_answer: Callable[[str, Request, Answer], None] | None = None


class Step:
    forks: ClassVar[bool] = False  # whether `apply` returns new items
    in_order: ClassVar[bool] = False  # whether it must see items in input order

    def __init__(self, context: Context, location: Location, name: str) -> None:
        self.context, self.location, self.name = context, location, name
        self.columns: dict[str, Any] = {}  # that it adds to every item, with their JSON Schemas
        self.optional_columns: list[str] = []
        self.templates: list[Compiled] = []
        self.fan_out = 1  # how many items one becomes, as far as is known beforehand
        self.seed = context.job.sampling.seed

    def apply(self, item: Item) -> list[Item] | Calling[None] | None:
        """Change the item, replace it with others, or start asking the model. Raises `Ended`."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Do the slow checks, before any row. Raises `JobError`."""

    def where(self, *keys: str | int) -> str:
        return self.context.job.where(*self.location, *keys)

    def compile(self, kind: Callable[[str, str, Any], C], source: str, *keys: str | int) -> C:
        compiled = kind(source, self.where(*keys), (self.seed, self.name, keys))
        self.templates.append(compiled)
        return compiled

    def template(self, source: str, *keys: str | int) -> Template:
        return self.compile(Template, source, *keys)

    def expression(self, source: str, *keys: str | int) -> Expression:
        return self.compile(Expression, source, *keys)


def brief(value: Any, width: int = 60) -> str:
    """A value, short enough for a reason."""
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."
