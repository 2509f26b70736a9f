"""What every format needs of a row: the columns that it writes, their check, and its split."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache

from pipeline.images.files import Changed, Unusable
from pipeline.images.finding import is_remote
from pipeline.images.held import by_content, images_in, labels_of, with_paths
from pipeline.job import Output
from pipeline.outputs.clean_images import names_copy
from pipeline.records import Image, Message
from pipeline.records.rows import Parts, Placement, Refusal
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps import truncation
from pipeline.steps.base import Context, Ended, Failed, Filtered, Step, storable
from pipeline.steps.columns import refusal
from pipeline.steps.exports.splits import Splitter
from pipeline.steps.exports.turns import check_turns
from pipeline.steps.item import Cuts, Item
from pipeline.system.time_limit import TooSlow
from pipeline.templates import Expression, RenderError, Template, expression_or_template

_AS_TEXT = "To write only its path, rename that column in output.columns"


class Export(Step):
    """The step of one output. It adds a `Placement` to `item.export`."""

    def __init__(self, context: Context, position: int) -> None:
        job = context.job
        super().__init__(context, job.output_location(position), "output")
        self.position = position  # among the job's outputs
        self.spec: Output = job.outputs[position]
        if len(job.outputs) > 1:
            self.label = f"output {job.output_names()[position]}"
        self.ends_rows = job.has_plain_output  # or else `end_row` does, after the last output
        self.test = self.condition(self.spec.where, "where") if self.spec.where else None
        self._job_shows_images = job.shows_images
        self._holds_images = self.spec.holds_images
        self._splitter = Splitter(self, self.spec)
        self._computed = {
            name: self.compile(expression_or_template, source, "columns", name)
            for name, source in self.spec.computed_columns.items()
        }
        self._labels = ["_meta", "id", "custom_id", context.job.input.id or "id"]
        self._labels += [name for name, each in self._computed.items() if self._is_label(each)]

    @property
    def seed_name(self) -> str:
        """Not its label, which other outputs change."""
        return self.name

    def about(self, notice: str) -> str:
        """The notice, saying which output it is about if there are several."""
        return notice if self.label == self.name else f"In {self.label}: {notice}"

    @property
    def awaits_rows(self) -> bool:
        """Whether it can decide nothing in this pass over the input."""
        return False

    def apply(self, item: Item) -> None:
        with self.apart(item):
            self.select(item)
            self.place(item)

    @contextmanager
    def apart(self, item: Item) -> Iterator[None]:
        """Keep this output's refusal, and its notes in `_meta`, from reaching the others."""
        if self.ends_rows:
            yield
            return
        meta = item.meta
        item.meta = dict(meta)
        try:
            yield
        except (Ended, RenderError, TooSlow) as ending:
            status = ending.status if isinstance(ending, Ended) else "failed"
            status = "pending" if self.awaits_rows else status
            lost = Refusal(step=self.number, status=status, reason=str(ending) or None)
            _add(item, {"refusal": lost})
        finally:
            item.meta = meta

    def select(self, item: Item) -> None:
        if self.test and not self.test.evaluate(item):
            raise Filtered(refusal(self.test))

    def place(self, item: Item) -> None:
        self.refuse_truncated(item)
        own_keys = len(item.meta)
        split = self._splitter.assign(item)
        item.meta = truncation.marked(item.meta, item.cuts)
        parts = self.parts(item)
        columns = self._chosen_columns(item)
        for messages in self.conversations(parts):
            check_turns(messages)
        placement = Placement(split=split, parts=parts)
        if self._holds_images:
            written = item.inherited | item.added if self.spec.writes_whole_rows else columns
            if found := self._with_images_found(item, written):
                placement["found"] = found
            self._check_images(item, [parts, written, found])
        if self._splitter.needs_claims(item):
            self._splitter.claim(item, split, self.lines(item, parts, columns))
        if self._computed:
            placement["columns"] = storable(self._with_own_marks(item, columns))
        if len(item.meta) > own_keys and not self.ends_rows:
            placement["meta"] = item.meta
        _add(item, placement)

    def parts(self, item: Item) -> Parts:
        return {}

    def texts(self, item: Item) -> object:
        """All that the format itself would write of the row."""
        return self.parts(item)

    def conversations(self, parts: Parts) -> list[list[Message]]:
        """Those that a trainer will read."""
        return []

    def lines(self, item: Item, parts: Parts, columns: Columns) -> list[Value]:
        """What a model would learn from each line of the row. An id is no part of that."""
        written = columns if self.spec.columns is not None else item.inherited | item.added
        labels = {find_column(written, name) for name in self._labels}
        content = {name: value for name, value in written.items() if name not in labels}
        digests = labels_of([*images_in(content), *item.images_shown])
        return [by_content(content, digests)] if content else []

    def refuse_truncated(self, item: Item) -> None:
        """Raises `Failed` if the row would write truncated text, and nothing would mark it."""
        if self.spec.keep_truncated or not truncation.is_affected(item):
            return
        cuts: Cuts = {}
        with suppress(RenderError, Ended):  # it has yet to get a column, or will end for this
            if not self._shows_mark(item):
                cuts = truncation.trace(item, self._written(item), self._written)
        for cause in cuts.values():
            raise Failed(f"{cause}. To write such rows, set output.keep_truncated")

    def _with_images_found(self, item: Item, written: Columns) -> Columns:
        """A path would lead nowhere from the dataset's folder. A text job's stay as they are,
        unless they are those of an earlier job's dataset."""
        is_of_text = not self._job_shows_images and not item.images_shown
        if is_of_text and not names_copy(written.get("images") or written.get("image")):
            return {}

        def images_at(path: str) -> Value:
            try:
                pages = self.context.image_finder(item.file).find(path)
            except Unusable as error:
                # The step may have put a folder before it.
                pages = [each for each in item.images_shown if each.file.endswith(f"/{path}")]
                if not pages and (is_of_text or is_remote(path)):
                    return path
                if not pages:
                    raise Failed(f"{error}. {_AS_TEXT}") from None
            return pages[0] if len(pages) == 1 else pages

        return with_paths(written, images_at)

    def _check_images(self, item: Item, written: object) -> None:
        """Fail the row now if an image cannot be copied. One that a model was shown can be."""
        held = images_in(written)
        if not held:
            return
        self.context.index.facts.writes_images = True
        shown = item.images_shown
        for image in held:
            if image not in shown and (fault := _fault_of(image, image.name)):
                raise Failed(fault)

    def _shows_mark(self, item: Item) -> bool:
        """Whether a reader could tell. A trainer reads only messages, so no column tells it."""
        if self.spec.format in ("chat", "preference"):
            return False
        if self.spec.format == "openai-batch" or self.spec.columns is None:
            return True
        marked = replace(item, meta=truncation.marked(item.meta, item.cuts))
        unmarked = replace(item, meta=truncation.unmarked(item.meta))
        return self._of_meta(marked) != self._of_meta(unmarked)

    def _of_meta(self, item: Item) -> Columns:
        """The written columns that only tell of `_meta`."""
        columns = self._chosen_columns(item)
        telling = [name for name, each in self._computed.items() if set(each.reads) == {"_meta"}]
        return {name: columns[name] for name in ("_meta", *telling) if name in columns}

    def _written(self, item: Item) -> list[object]:
        return [self.texts(item), self._chosen_columns(item)]

    def _chosen_columns(self, item: Item) -> Columns:
        if not isinstance(self.spec.columns, list):
            return {name: _column(each, item) for name, each in self._computed.items()}
        columns = item.columns
        return {name: columns.get(find_column(columns, name) or name) for name in self.spec.columns}

    def _with_own_marks(self, item: Item, columns: Columns) -> Columns:
        """A later job knows the columns by their new names."""
        if not (item.cuts and isinstance(meta := columns.get("_meta"), dict)):
            return columns
        cuts = truncation.trace(item, columns, self._chosen_columns)
        return columns | {"_meta": truncation.marked(meta, cuts)}

    def _is_label(self, column: Expression | Template) -> bool:
        return bool(column.reads) and all(find_column(self._labels, name) for name in column.reads)


@lru_cache(maxsize=256)  # a row's samples and outputs have the same images
def _fault_of(image: Image, _name: str) -> str | None:
    from pipeline.images import pixels  # a text job does not import Pillow

    try:
        pixels.check(image)
    except Changed:  # which stops the writing, so that the next run reads it again
        return None
    except Unusable as error:
        return str(error)
    return None


def _add(item: Item, placement: Placement) -> None:
    item.export = {"outputs": [*item.export.get("outputs", ()), placement]}


def _column(written: Expression | Template, item: Item) -> Value:
    """A column that is only renamed is null where a row lacks it, as it is in a list of names."""
    is_renamed = isinstance(written, Expression) and written.reads == [written.source]
    if is_renamed and not find_column(
        [*item.columns, *item.origin.tables, "row"], written.reads[0]
    ):
        return None
    return written.evaluate(item)
