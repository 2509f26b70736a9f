"""`dedup` compares a row with the earlier rows that it kept, or else with those of `against`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, ClassVar, Self, cast

from pydantic import Field, model_validator

from pipeline import inputs
from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import count, file_line, public_name
from pipeline.job.fields import Count, Fraction, Name
from pipeline.job.generation import EmbedderOrName
from pipeline.job.input import Input, References
from pipeline.job.job import Location
from pipeline.job.steps import (
    Conditional,
    StepSpec,
)
from pipeline.job.template_files import IncludingText
from pipeline.records.rows import DuplicateCheck, Row
from pipeline.records.values import composed
from pipeline.steps.base import Context, Filtered, Routine, Step, Turn
from pipeline.steps.dedup.cosine import CosineIndex
from pipeline.steps.dedup.embedding import Embedder
from pipeline.steps.dedup.index import ExactIndex, Passage, TextIndex
from pipeline.steps.dedup.minhash import MinHashIndex
from pipeline.steps.dedup.ngrams import NgramIndex
from pipeline.steps.item import Item, Origin
from pipeline.templates import RenderError, Template
from pipeline.templates.braces import check_braces

MAX_NGRAM = 100
_BLOCK = 256  # rows that are sketched together, or whose vectors are compared in one product


class DedupSpec(Conditional, StepSpec):
    """Keeps the first of each set of duplicates, in input order."""

    kind: ClassVar[str] = "dedup"
    compares_rows: ClassVar[bool] = True
    dedup: IncludingText
    """A template for the text to compare."""
    similarity: Annotated[Fraction, Field(gt=0)] | None = None
    """Also drop texts at least this alike."""
    embedding: EmbedderOrName | None = None
    """A sentence-transformers model, which makes `similarity` a cosine."""
    ngram: Annotated[Count, Field(le=MAX_NGRAM)] | None = None
    """Drop texts that share a run of this many words."""
    against: References | None = None
    """Compare each row with this input, instead of with earlier rows."""
    name: Name | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ngram and (self.similarity or self.embedding):
            other = "embedding" if self.embedding else "similarity"
            raise ValueError(f"give only one of ngram and {other}; for both, write two steps")
        if self.embedding and not self.similarity:
            raise ValueError(
                "embedding needs similarity, since each model has its own scale. Try 0.9, and "
                "read the pairs on each side of it in the report"
            )
        return self

    @classmethod
    def ruled_out(cls, written: Mapping[str, object]) -> Iterator[str]:
        if "ngram" in written:
            yield "similarity"
        if "similarity" in written or "embedding" in written:
            yield "ngram"
        if "similarity" not in written or "ngram" in written:
            yield "embedding"

    @property
    def inputs(self) -> dict[str, Input]:
        return {"against": self.against} if self.against else {}


class Dedup(Step):
    Spec = DedupSpec
    sees_each_row = True  # with `against` too, since the dataset's card says how many it dropped

    def __init__(self, context: Context, location: Location, name: str, spec: DedupSpec) -> None:
        super().__init__(context, location, name)
        self.spec = spec
        self._text = _varying(self.template(spec.dedup, "dedup"), spec.dedup)
        self.index = _index(context, str(location), spec)
        self._embedder: Embedder | None = None
        if spec.embedding:
            self._embedder = Embedder(self, cast(CosineIndex, self.index), spec.embedding)
            self.calls = True
        if spec.similarity:
            self.batch_size = _BLOCK
        self.is_ordered = not spec.against
        self._references = _References(self, spec.against) if spec.against else None

    def prepare(self, tick: Callable[[int], object]) -> DuplicateCheck:
        return DuplicateCheck(
            step=self.label,
            key=str(self.location),
            method=self.index.method,
            threshold=self.spec.similarity,
            against=self._references.add_to(self.index, tick) if self._references else None,
        )

    def _passage(self, item: Item) -> Routine[Passage]:
        row = f"{item.id}, sample {item.sample}" if item.sample else item.id
        text = self._text.render(item)
        if not self._embedder:
            return Passage(item.sort_key, row, text)
        text = composed(text)
        windows = yield from self._embedder.embed(text, item)
        return Passage(item.sort_key, row, text, windows)

    def look_ahead(self, turns: list[Turn]) -> None:
        self.index.look_ahead([cast(Passage, turn.preview) for turn in turns])

    def apply(self, item: Item) -> Routine[None]:
        passage = yield from self._passage(item)
        if self._references:
            reason = self.index.find(passage)
        else:
            yield Turn(passage)
            reason = self.index.claim(passage)
        if reason:
            raise Filtered(reason)


class _References:
    """The texts of `against`. They go into the index before every row, and no row does."""

    def __init__(self, step: Step, against: References) -> None:
        self._step = step
        self._input = against
        # Not among `templates`, which are checked against the job's own columns.
        template = Template(self._input.text, step.where("against", "text"))
        step.context.tokenizers.lend(template)
        self._reference = _varying(template, self._input.text)

    def add_to(self, index: TextIndex, tick: Callable[[int], object]) -> str:
        """Returns what they are, in words."""
        context = self._step.context
        source = inputs.open_input(self._input, context.job.folder)
        total = 0
        for number, row in enumerate(self._rows(source, tick)):
            name = file_line(row.file, row.line)
            place = file_line(source.places.get(row.file, row.file), row.line)
            if row.error:  # or else whatever it holds would pass unchecked
                raise JobError(self._step.about_input("against", f"{place}: {row.error}"))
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
                index.add(Passage(sort_key, name, text))
                total += 1
            if number % _BLOCK == 0:
                tick(number)
        source.check_unchanged()
        if not total:
            raise JobError(f"{self._reference.where}: this is empty for every row")
        for notice in source.notices:
            context.tell(self._step.about_input("against", notice))
        return f"{count(total, 'text')} of {self._title()}"

    def _rows(self, source: inputs.Source, tick: Callable[[int], object]) -> Iterator[Row]:
        try:
            yield from source.rows(self._step.context.extractions, tick)
        except JobError as error:
            raise JobError(self._step.about_input("against", str(error))) from None

    def _title(self) -> str:
        """What a card calls the references."""
        if self._input.dataset:
            return public_name(self._input.dataset)
        names = ["a folder" if path.is_dir() else path.name for path in self._input.path]
        return ", ".join(names) or "a grid"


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
