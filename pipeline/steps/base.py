"""What every step is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeVar, cast, overload

from pipeline.documents.extractions import Extractions
from pipeline.feedback.errors import JobError, Tell
from pipeline.inputs import without_nulls
from pipeline.job import Job
from pipeline.job.generation import AnyModel
from pipeline.job.job import Location
from pipeline.job.signatures import signatures
from pipeline.job.steps import CallsCode
from pipeline.records import Answer, Model, Request, keys, values
from pipeline.records.calls import Call, Code, Invocation, Lookup, Returned
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps.item import Cuts, Item
from pipeline.store import Answers, Status, Store, names
from pipeline.store.redos import Redo, Redos
from pipeline.templates import Compiled, Condition, Expression, Template
from pipeline.templates.inference import Use
from pipeline.usercode import versions
from pipeline.usercode.calling import Inspected

C = TypeVar("C", bound=Compiled)
T = TypeVar("T")
V = TypeVar("V", bound=Value)

# A generator that yields calls through `result_of`, and is sent the result of each.
Coroutine = Generator[Call | Lookup, Answer | Returned, T]


@overload
def result_of(call: Request | Lookup) -> Coroutine[Answer]: ...
@overload
def result_of(call: Invocation) -> Coroutine[Returned]: ...
def result_of(call: Call | Lookup) -> Coroutine[Answer | Returned]:
    return (yield call)


class Ended(Exception):
    """Raised by a step for an item that goes no further, with the reason."""

    status: ClassVar[Status]


class Filtered(Ended):
    status = "filtered"


class Failed(Ended):
    status = "failed"


class Merged(Ended):
    """Its value is in the list of a `collect`."""

    status = "merged"


class Pending(Ended):
    """Its outcome cannot be known in this pass over the input."""

    status = "pending"


@dataclass(slots=True)
class Context:
    """What steps are built from."""

    job: Job
    pin: Callable[[AnyModel], Model]
    inspect: Callable[[Code], Returned]  # loads the user's code, and says what it is
    index: Store  # whose ledgers remember the rows so far
    answers: Answers  # for their notes; a step gets an answer only by yielding a call
    tell: Tell = lambda notice: None  # shows the user a text, unless it has already
    structs: Mapping[str, Collection[str]] = field(default_factory=dict)  # columns, by input file
    extractions: Extractions = field(default_factory=Extractions)  # of the documents that it reads
    date: str = ""  # of the first run, for the chat templates that print it
    retry_failed: bool = False
    # Hears of each answer, stored ones too, with the name of its step and the row that asked.
    on_answer: Callable[[str, Item, Request, Answer], None] | None = None
    on_call: Callable[[str, Item, str], None] | None = None  # hears of what a redo could mark
    labels: dict[Location, str] = field(init=False)
    lasting_names: dict[str, str] = field(init=False)  # of the steps, by their labels
    redos: Redos = field(init=False)

    def __post_init__(self) -> None:
        self.labels = self.job.labels()
        step_signatures = signatures(self.job)
        self.lasting_names = names.of_steps(self.answers, step_signatures)
        self.redos = Redos(self.answers, step_signatures)

    def padded(self, item: Item) -> Collection[str]:
        """Its columns in which Arrow has given each object the fields of the others, as nulls."""
        return self.structs.get(item.file, ())

    def is_padded(self, item: Item, columns: Iterable[str]) -> bool:
        return any(find_column(self.padded(item), name) for name in columns)

    def unpadded(self, item: Item) -> Columns:
        """All its columns, without those nulls."""
        columns = item.inherited | item.added
        return columns | {name: without_nulls(columns.get(name)) for name in self.padded(item)}


class Step:
    """Sees each item alone, unless it is an `OrderedStep` or a `GroupStep`."""

    calls: ClassVar[bool] = False  # whether it makes calls, whose results are stored
    fan_out: int | None = 1  # how many rows one becomes, if that is known beforehand
    may_replace = False  # whether its column may be one that the row has already

    def __init__(self, context: Context, location: Location, name: str) -> None:
        self.context, self.location, self.name = context, location, name
        self.label = context.labels.get(location, name)  # `name 2`, if it is the second so named
        self.columns: dict[str, Value] = {}  # that it adds to every item, with their JSON Schemas
        self.optional_columns: list[str] = []
        self.spare_columns: list[str] = []  # for calls to a row's own tools, if the names are free
        self.templates: list[Compiled] = []
        self.uses: dict[Compiled, Use] = {}  # what some of their values are taken for
        self.seed = context.job.sampling.seed

    def apply(self, item: Item) -> list[Item] | Coroutine[None] | None:
        """Change the item, replace it with others, or start making calls. Raises `Ended`."""
        raise NotImplementedError

    def put(self, item: Item, value: Value, cuts: Cuts | None = None) -> None:
        """Set this step's column. Whatever else it adds to the item must come after."""
        if self.may_replace:
            item.clear(self.name)
        item.added[self.name] = value
        if cuts:
            item.mark_truncated(self.name, cuts)

    def prediction(self, item: Item) -> tuple[Value, float | None]:
        """What `gold` is compared with, and how sure the step was of it."""
        meta = item.meta.get(self.name)
        return item.added[self.name], meta.get("confidence") if isinstance(meta, dict) else None

    @property
    def lasting_name(self) -> str:
        """Its label before any rename."""
        return self.context.lasting_names[self.label]

    @property
    def redone(self) -> list[int | str]:
        """What changes when the step is asked anew for all rows."""
        return salt_of(self.context.redos.of_step(self.label))

    def redo_of(
        self, item: Item, identity: object, keys_under: Callable[[Redo | None], Sequence[str]]
    ) -> Redo | None:
        """The redo under which a call is made. `keys_under` says where each would store its result,
        and `identity` tells the call from others that would share it."""
        context = self.context
        if not context.redos and not context.on_call:
            return None
        call = keys.digest([keys_under(None)[0], identity])
        if context.on_call:
            context.on_call(self.label, item, call)

        def is_stored(redo: Redo | None) -> bool:
            return context.answers.has_any(*keys_under(redo))

        return context.redos.of_call(self.label, item.row_name, call, is_stored)

    def load(
        self, reference: str, spec: CallsCode, *keys: str | int, is_tool: bool = False
    ) -> tuple[Code, Inspected]:
        """The user's code that those keys name. Raises `JobError`."""
        found = versions.resolve(reference, self.context.job)
        code = replace(found, timeout=spec.timeout, concurrency=spec.concurrency)
        code = replace(code, toolset=self) if is_tool else code
        if (returned := self.context.inspect(code)).error is not None:
            raise JobError(f"{self.where(*keys)}: {returned.error}")
        return code, cast(Inspected, returned.value)

    def where(self, *keys: str | int) -> str:
        return self.context.job.where(*self.location, *keys)

    def warn(self, text: str, *keys: str | int) -> None:
        self.context.tell(f"{self.where(*keys)}: {text}")

    def compile(self, kind: Callable[[str, str, object], C], source: str, *keys: str | int) -> C:
        compiled = kind(source, self.where(*keys), (self.seed, self.label, keys))
        self.templates.append(compiled)
        return compiled

    def template(self, source: str, *keys: str | int) -> Template:
        return self.compile(Template, source, *keys)

    def expression(self, source: str, *keys: str | int) -> Expression:
        return self.compile(Expression, source, *keys)

    def condition(self, source: str, key: str) -> Condition:
        return self.compile(Condition, source, key)


class OrderedStep(Step):
    """Sees items in input order."""

    batch_size = 1  # how many items it would rather be shown at once, by `look_ahead`

    def look_ahead(self, items: list[Item]) -> None:
        """These will be applied next."""


def salt_of(redo: Redo | None) -> list[int | str]:
    return redo.salt if redo else []


def brief(value: object, width: int = 60) -> str:
    """A value, short enough for a reason."""
    text = repr(value)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def storable(value: V) -> V:
    """A copy, as the checkpoint would give it back. Raises `Failed`."""
    try:
        return values.loads(values.dumps(value))
    except (TypeError, ValueError) as error:
        raise Failed(str(error)) from None
