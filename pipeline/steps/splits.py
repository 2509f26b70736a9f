"""The steps that split a row: `n`, `explode` and `chunk`."""

from __future__ import annotations

from collections.abc import Sequence

from pipeline.feedback.errors import JobError
from pipeline.job.job import Location
from pipeline.job.steps import ChunkSpec, ExplodeSpec, makes_pieces
from pipeline.records.values import Value
from pipeline.steps import truncation
from pipeline.steps.base import Context, Failed, Filtered, Step, brief, storable
from pipeline.steps.chunking import Characters, Tokens, chunks
from pipeline.steps.item import Item
from pipeline.store import names
from pipeline.templates import expression_or_template


class Splitting(Step):
    """Replaces a row with several."""

    to_collect = 0  # how many steps ahead the `collect` is that closes this split, if one does

    def children(self, item: Item) -> list[Item]:
        raise NotImplementedError

    def apply(self, item: Item) -> list[Item]:
        return self.with_whole(item, self.children(item), item.step)

    def with_whole(self, item: Item, children: list[Item], at: int) -> list[Item]:
        """The row itself goes ahead to its `collect`, and waits there for its children."""
        if not self.to_collect:
            return children
        whole = item.jump(len(children), at + self.to_collect)
        whole.is_collecting, whole.first_step = True, whole.step + 1
        return [*children, whole]


class Pieces(Splitting):
    """Makes any number of pieces of a row. They share its columns, which are not copied."""

    fan_out = None

    def __init__(self, context: Context, location: Location, name: str) -> None:
        super().__init__(context, location, name)
        # After a `collect`, the same row may be split again.
        splits = [at for at, step in context.job.all_steps() if makes_pieces(step)]
        self._number = splits.index(location)

    def pieces(self, item: Item) -> Sequence[Value]:
        raise NotImplementedError

    def children(self, item: Item) -> list[Item]:
        if not (pieces := self.pieces(item)):
            raise Filtered("empty")
        cuts = truncation.of_items(truncation.trace(item, pieces, self.pieces), len(pieces))
        split = [item.identity, self._number]
        # An older index does not say which sample or round a piece was of.
        origin = None if item.samples or item.rounds else (item.name, self.name)
        own_names = names.of_pieces(self.context.answers, split, item.row_name, pieces, origin)
        children = item.split(own_names, replacing=self.name)
        for child, piece, cuts_of_piece in zip(children, pieces, cuts, strict=True):
            self.put(child, piece, cuts_of_piece)
        return children


class Explode(Pieces):
    def __init__(self, context: Context, location: Location, name: str, spec: ExplodeSpec) -> None:
        super().__init__(context, location, name)
        self._items = self.expression(spec.explode, "explode")
        self.columns[name] = {}

    def pieces(self, item: Item) -> Sequence[Value]:
        if not isinstance(pieces := self._items.evaluate(item), list):
            raise Failed(f"explode needs a list, not {brief(pieces)}")
        return storable(pieces)


class Chunk(Pieces):
    def __init__(self, context: Context, location: Location, name: str, spec: ChunkSpec) -> None:
        super().__init__(context, location, name)
        self._text = self.compile(expression_or_template, spec.chunk, "chunk")
        self._spec = spec
        self._unit = self._tokens() if spec.unit == "tokens" else Characters()
        self.columns[name] = {"type": "string"}

    def pieces(self, item: Item) -> list[str]:
        if not isinstance(text := self._text.evaluate(item), str):
            raise Failed(f"chunk needs text, not {brief(text)}")
        spec = self._spec
        return list(chunks(text, spec.size, spec.overlap, self._unit, spec.sections))

    def _tokens(self) -> Tokens:
        model = self._spec.model
        if not model or not model.name or model.url:
            raise JobError(
                f"{self.where('unit')}: the job has no local model whose tokens could be counted; "
                "give this step a `model`, of which only the tokenizer is fetched"
            )
        try:
            return Tokens(self.context.pin(model))
        except ValueError as error:
            raise JobError(f"{self.where('unit')}: {error}") from None
