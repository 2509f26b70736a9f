"""What every step is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import ClassVar, NamedTuple, Protocol, TypeVar, cast, overload

from pipeline.documents.extractions import Extractions
from pipeline.feedback.errors import JobError, Tell
from pipeline.images.finding import Finder, Surroundings
from pipeline.inputs import without_nulls
from pipeline.inputs.reviews import Reviews, read_reviews
from pipeline.job import Job
from pipeline.job.generation import AnyModel
from pipeline.job.job import Location
from pipeline.job.signatures import signatures
from pipeline.job.steps import CallsCode, StepSpec
from pipeline.records import Answer, Model, Request, keys, values
from pipeline.records.calls import Call, Code, Invocation, Lookup, Returned
from pipeline.records.rows import DuplicateCheck
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps.item import Cuts, Item
from pipeline.steps.tokenizers import Tokenizers
from pipeline.store import Answers, Parent, Status, Store, names
from pipeline.store.redos import AskedCall, Redo, Redos
from pipeline.system.time_limit import TooSlow
from pipeline.templates import Compiled, Condition, Expression, Template, sizes
from pipeline.templates.inference import Use
from pipeline.usercode import versions
from pipeline.usercode.calling import Inspected

C = TypeVar("C", bound=Compiled)
T = TypeVar("T")
V = TypeVar("V", bound=Value)


class Turn(NamedTuple):
    """Waits until every earlier row has gone past this step, or ended."""

    preview: object = None  # for the step's `look_ahead`


class Demand(Protocol):
    """What a later step still wants: rows of one value of a `cap`, or members of one `vote`."""

    @property
    def step(self) -> int: ...

    @property
    def reason(self) -> str:
        """Why a row is dropped, once no more are wanted."""

    def missing(self, sort_key: bytes) -> int:
        """How many more must come, at least, after those that have come before this row."""


class Offer(NamedTuple):
    """Waits until the demand wants this row. `Unwanted` is raised if it never will."""

    demand: Demand
    most: float  # how many rows this one may have become by then
    guess: float  # at how much of the demand it will meet, until others have shown
    until: int  # it is under way until it gets to this step


class Fork(NamedTuple):
    """Runs children side by side. They are made one by one, as there is room for them."""

    children: int
    start: Callable[[int], tuple[Item, Routine[list[Item]]]]
    until: int  # the number of the last step that they take
    stored: Parent | None = None
    are_rows: bool = True  # or else they are only work that is done for this one


class End(NamedTuple):
    """Records what has become of an item."""

    item: Item


Effect = Call | Lookup | Turn | Offer | Fork | End
Response = Answer | Returned | list[Item] | None

# A generator that yields effects, and is sent the response to each. `runner/walk.py` runs them.
Routine = Generator[Effect, Response, T]


class Split(NamedTuple):
    """The items that go on in place of one."""

    size: int
    child: Callable[[int], Item]
    stored: Parent | None = None  # if they are pieces
    # What is left of the step for each of them to do.
    then: Callable[[Item], Applied] | None = None


# What a step gives: a coroutine if it has to wait, and a `Split` if others take the item's place.
Applied = Routine[Split | None] | Split | None


@overload
def result_of(call: Request | Lookup) -> Routine[Answer]: ...
@overload
def result_of(call: Invocation) -> Routine[Returned]: ...
@overload
def result_of(call: Fork) -> Routine[list[Item]]: ...
def result_of(call: Effect) -> Routine[Response]:
    return (yield call)


class Ended(Exception):
    """Raised by a step for an item that goes no further, with the reason."""

    status: ClassVar[Status]


class Kept(Ended):
    status = "kept"


class Filtered(Ended):
    status = "filtered"


class Unwanted(Filtered):
    """Filtered by a later step, and spared the way there."""

    def __init__(self, reason: str, step: int) -> None:
        super().__init__(reason)
        self.step = step


class Failed(Ended):
    status = "failed"


class Merged(Ended):
    """Its value is in the list of a `collect`."""

    status = "merged"


class Pending(Ended):
    """Its outcome cannot be known in this pass over the input."""

    status = "pending"


def end(item: Item, ending: BaseException) -> None:
    """Anything but an `Ended` is a template's failure."""
    item.status = ending.status if isinstance(ending, Ended) else "failed"
    item.reason = str(ending) or None
    item.attempted |= isinstance(ending, TooSlow)
    if isinstance(ending, Unwanted):
        item.note("spared")
        item.step = ending.step
        item.note("early")
    item.note(item.status)


@dataclass(slots=True)
class Context:
    """What steps are built from."""

    job: Job
    pin: Callable[[AnyModel], Model]
    inspect: Callable[[Code], Returned]  # loads the user's code, and says what it is
    index: Store  # whose ledgers remember the rows so far
    answers: Answers  # for their notes; a step gets an answer only by yielding a call
    tell: Tell = lambda notice: None  # shows the user a text, unless it has already
    input_files: Collection[str] = ()  # as rows name them
    structs: Mapping[str, Collection[str]] = field(default_factory=dict)  # columns, by input file
    surroundings: Callable[[str], Surroundings] = lambda file: Surroundings((), ())  # by input file
    padded_by_steps: list[str] = field(default_factory=list)  # other columns that hold structs
    extractions: Extractions = field(default_factory=Extractions)  # of the documents that it reads
    date: str = ""  # of the first run, for the chat templates that print it
    retry_failed: bool = False
    traces_calls: bool = False  # whether items remember the calls that a redo could mark
    labels: dict[Location, str] = field(init=False)
    lasting_names: dict[str, str] = field(init=False)  # of the steps, by their labels
    redos: Redos = field(init=False)
    reviews: Reviews = field(init=False)
    tokenizers: Tokenizers = field(init=False)

    def __post_init__(self) -> None:
        self.labels = self.job.labels()
        step_signatures = signatures(self.job)
        self.lasting_names = names.of_steps(self.answers, step_signatures)
        self.redos = Redos(self.answers, step_signatures)
        self.reviews = read_reviews(self.job.reviews_file)
        self.tokenizers = Tokenizers(self.job, self.pin)
        self.surroundings = lru_cache(maxsize=16)(self.surroundings)

    def image_finder(self, file: str) -> Finder:
        """For the rows of that input file."""
        known = self.extractions.known_images
        return Finder(self.surroundings(file), self.job.folder, known, self.extractions.images)

    def padded(self, item: Item) -> Collection[str]:
        """Its columns in which Arrow has given each object the fields of the others, as nulls."""
        return [*self.structs.get(item.file, ()), *filter(item.has, self.padded_by_steps)]

    def is_padded(self, item: Item, columns: Iterable[str]) -> bool:
        return any(find_column(self.padded(item), name) for name in columns)

    def unpadded(self, item: Item) -> Columns:
        """All its columns, without those nulls."""
        columns = item.inherited | item.added
        return columns | {name: without_nulls(columns.get(name)) for name in self.padded(item)}


class Step:
    """What a job does to each row. `CONTRIBUTING.md` shows how to add a kind."""

    Spec: ClassVar[type[StepSpec]]  # its keys in a job file
    is_ordered = False  # whether it compares a row with earlier ones, and so yields a `Turn`
    sees_each_row = False  # whether it would be noticed if a row that is dropped later missed it
    runs_user_code = False
    batch_size = 1  # how many turns it would rather be shown at once, by `look_ahead`
    calls = False  # whether it makes calls, whose results are stored
    fan_out: int | None = 1  # how many rows one becomes, if that is known beforehand
    may_replace = False  # whether its column may be one that the row has already
    is_optional = False  # whether a row goes on with null where it fails

    def __init__(self, context: Context, location: Location, name: str) -> None:
        self.context = context
        self.location = location
        self.name = name
        self.label = context.labels.get(location, name)  # `name 2`, if it is the second so named
        self.number = 0  # in the plan's list of steps, once it is there
        self.columns: dict[str, Value] = {}  # that it adds to every item, with their JSON Schemas
        self.optional_columns: list[str] = []
        self.spare_columns: list[str] = []  # for calls to a row's own tools, if the names are free
        self.templates: list[Compiled] = []
        self.uses: dict[Compiled, Use] = {}  # what some of their values are taken for
        self.own_names: dict[Compiled, list[str]] = {}  # what some of them see beside the row
        self.has_failed = False  # for any row so far, if it is optional
        self.seed = context.job.sampling.seed

    def apply(self, item: Item) -> Applied:
        """Change the item, or split it. A step that must wait is a generator. Raises `Ended`."""
        raise NotImplementedError

    def read_inputs(self, tick: Callable[[int], object]) -> None:
        """Called in every session, before the job's columns are checked. Raises `JobError`."""

    def prepare(self, tick: Callable[[int], object]) -> DuplicateCheck | None:
        """Called once for a job's index, before any row. Returns what the report should list."""

    def look_ahead(self, turns: list[Turn]) -> None:
        """These will be taken next."""

    def skip(self, item: Item) -> None:
        """Called instead of `apply` where `when` is false."""

    def miss(self, item: Item) -> None:
        """Called instead of `apply` for an item that has ended at an earlier step."""

    @property
    def model_steps(self) -> Sequence[Step]:
        """The steps that send its requests, in the order of first use."""
        return []

    def put(self, item: Item, value: Value, cuts: Cuts | None = None) -> None:
        """Set this step's column. Whatever else it adds to the item must come after."""
        if self.may_replace:
            item.clear(self.name)
        item.added[self.name] = value
        item.size += sizes.size_of(value)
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
    def seed_name(self) -> str:
        """What sets its templates' random draws apart from other steps'."""
        return self.label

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
        if not context.redos and not context.traces_calls:
            return None
        call = keys.digest([keys_under(None)[0], identity])
        if context.traces_calls:
            item.calls += (AskedCall(self.label, item.origin.name, call),)

        def is_stored(redo: Redo | None) -> bool:
            return context.answers.has_any(*keys_under(redo))

        return context.redos.of_call(self.label, item.origin.name, call, is_stored)

    def load(
        self,
        reference: str,
        spec: CallsCode,
        *keys: str | int,
        is_tool: bool = False,
        options: Columns | None = None,
    ) -> tuple[Code, Inspected]:
        """The user's code that those keys name. Raises `JobError`."""
        self.runs_user_code = True
        code = versions.resolve(reference, self.context.job)
        code = replace(code, timeout=spec.timeout, concurrency=spec.concurrency, options=options)
        code = replace(code, pool=(self.label, "tools" if is_tool else reference), is_tool=is_tool)
        if (returned := self.context.inspect(code)).error is not None:
            raise JobError(f"{self.where(*keys)}: {returned.error}")
        return code, cast(Inspected, returned.value)

    def where(self, *keys: str | int) -> str:
        return self.context.job.where(*self.location, *keys)

    def about_input(self, key: str, message: str) -> str:
        """A reader's message on the input at `key`. It takes every input for the job's `input`."""
        own = message.replace("`input.", f"`{key}.").replace("`input:", f"`{key}:")
        return f"{self.where(key)}: {own}"

    def warn(self, text: str, *keys: str | int) -> None:
        self.context.tell(f"{self.where(*keys)}: {text}")

    def compile(self, kind: Callable[[str, str, object], C], source: str, *keys: str | int) -> C:
        compiled = kind(source, self.where(*keys), (self.seed, self.seed_name, keys))
        self.context.tokenizers.lend(compiled, self.location)
        self.templates.append(compiled)
        return compiled

    def template(self, source: str, *keys: str | int) -> Template:
        return self.compile(Template, source, *keys)

    def expression(self, source: str, *keys: str | int) -> Expression:
        return self.compile(Expression, source, *keys)

    def condition(self, source: str, *keys: str | int) -> Condition:
        return self.compile(Condition, source, *keys)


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
