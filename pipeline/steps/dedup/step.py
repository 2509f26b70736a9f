"""`dedup` compares a row with the earlier rows that it kept, or else with those of `against`."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from pipeline import inputs
from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import count, file_line, public_name
from pipeline.job.job import Location
from pipeline.job.steps import DedupSpec, References
from pipeline.records.rows import DuplicateCheck
from pipeline.records.values import composed
from pipeline.steps.base import Context, Filtered, OrderedStep, Routine, Step, Turn
from pipeline.steps.dedup.cosine import CosineIndex
from pipeline.steps.dedup.embedding import Embedder
from pipeline.steps.dedup.index import ExactIndex, Passage, TextIndex
from pipeline.steps.dedup.minhash import MinHashIndex
from pipeline.steps.dedup.ngrams import NgramIndex
from pipeline.steps.item import Item, Origin
from pipeline.templates import RenderError, Template
from pipeline.templates.braces import check_braces

_BLOCK = 256  # rows whose vectors are compared in one product


def dedup_step(context: Context, location: Location, name: str, spec: DedupSpec) -> Dedup:
    return (Against if spec.against else Unique)(context, location, name, spec)


class Dedup(Step):
    def __init__(self, context: Context, location: Location, name: str, spec: DedupSpec) -> None:
        super().__init__(context, location, name)
        self.spec = spec
        self._text = _varying(self.template(spec.dedup, "dedup"), spec.dedup)
        self.index = _index(context, str(location), spec)
        self._embedder: Embedder | None = None
        if spec.embedding:
            self._embedder = Embedder(self, cast(CosineIndex, self.index), spec.embedding)
            self.calls = True

    def prepare(self, tick: Callable[[int], object]) -> DuplicateCheck:
        """Called once for a job's index, before any row."""
        return DuplicateCheck(
            step=self.label,
            key=str(self.location),
            method=self.index.method,
            threshold=self.spec.similarity,
            against=None,
        )

    def _passage(self, item: Item) -> Routine[Passage]:
        row = f"{item.id}, sample {item.sample}" if item.sample else item.id
        text = self._text.render(item)
        if not self._embedder:
            return Passage(item.sort_key, row, text)
        text = composed(text)
        windows = yield from self._embedder.embed(text, item)
        return Passage(item.sort_key, row, text, windows)


class Unique(Dedup, OrderedStep):
    def __init__(self, context: Context, location: Location, name: str, spec: DedupSpec) -> None:
        super().__init__(context, location, name, spec)
        self.batch_size = _BLOCK if spec.embedding else 1

    def look_ahead(self, turns: list[Turn]) -> None:
        self.index.look_ahead([cast(Passage, turn.preview) for turn in turns])

    def apply(self, item: Item) -> Routine[None]:
        passage = yield from self._passage(item)
        yield Turn(passage)
        if reason := self.index.claim(passage):
            raise Filtered(reason)


class Against(Dedup):
    """The references go into the index as if they came before every row, and no row does."""

    def __init__(self, context: Context, location: Location, name: str, spec: DedupSpec) -> None:
        super().__init__(context, location, name, spec)
        self._input = cast(References, spec.against)
        # Not among `templates`, which are checked against the job's own columns.
        template = Template(self._input.text, self.where("against", "text"))
        self._reference = _varying(template, self._input.text)

    def prepare(self, tick: Callable[[int], object]) -> DuplicateCheck:
        source, total = inputs.open_input(self._input, self.context.job.folder), 0
        for number, row in enumerate(source.rows(self.context.extractions)):
            name = file_line(row.file, row.line)
            place = file_line(source.places.get(row.file, row.file), row.line)
            if row.error:  # or else whatever it holds would pass unchecked
                raise JobError(f"{self.where('against')}: {place}: {row.error}")
            sort_key = number.to_bytes(16)  # a row's begins with its position, which is 1 or more
            scope = Item(
                Origin(0, name, row.columns, {}, name), sort_key, name, row.columns, {"id": name}
            )
            if not number:
                check_braces(self._reference, row.columns)
            try:
                text = self._reference.render(scope)
            except RenderError as error:
                have = ", ".join(list(row.columns)[:20])
                raise JobError(
                    f"{self._reference.where}: {place}: {error}; it has {have}"
                ) from None
            if text.strip():
                self.index.add(Passage(sort_key, name, text))
                total += 1
            if number % _BLOCK == 0:
                tick(number)
        source.check_unchanged()
        if not total:
            raise JobError(f"{self._reference.where}: this is empty for every row")
        for notice in source.notices:
            self.context.tell(notice)
        return super().prepare(tick) | {"against": f"{count(total, 'text')} of {self._title()}"}

    def _title(self) -> str:
        """What a card calls the references."""
        if self._input.dataset:
            return public_name(self._input.dataset)
        names = ["a folder" if path.is_dir() else path.name for path in self._input.path]
        return ", ".join(names) or "a grid"

    def apply(self, item: Item) -> Routine[None]:
        passage = yield from self._passage(item)
        if reason := self.index.find(passage):
            raise Filtered(reason)


def _index(context: Context, key: str, spec: DedupSpec) -> TextIndex:
    if spec.ngram:
        return NgramIndex(context.index, key, spec.ngram, bool(spec.against))
    if spec.similarity and spec.embedding:
        return CosineIndex(context.index, key, spec.similarity, public_name(spec.embedding.name))
    if spec.similarity:
        return MinHashIndex(context.index, key, spec.similarity)
    return ExactIndex(context.index, key)


def _varying(template: Template, source: str) -> Template:
    if not template.reads:
        name = source.strip("{} ")
        raise JobError(
            f'{template.where}: this template is the same for every row; write "{{{{ {name} }}}}"'
        )
    return template
