"""From a step's `images`, and the image parts of messages, to the images that a model is shown."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from itertools import accumulate

from jinja2 import nodes

from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import count
from pipeline.images.files import Unusable
from pipeline.images.finding import NO_NETWORK, is_remote
from pipeline.images.kinds import has_image_suffix
from pipeline.records import Image, Message
from pipeline.records.images import PlacedImage
from pipeline.records.messages import images_of
from pipeline.records.values import find_column
from pipeline.steps.base import Context, Failed, Step
from pipeline.steps.item import Item, RowScope, item_of
from pipeline.templates import Expression, Template, expression_or_template

MARK = "<image>"  # in a text, where LLaVA's and LLaMA-Factory's datasets have an image

_SYNTAX = re.compile(r"\{[{%]|^[\['\"(]| (or|if|~|\|) ")  # which no plain path is taken to have


class ImageSource:
    """What the job writes for some images: a path, an expression, or a template for a path."""

    def __init__(self, step: Step, source: str, *keys: str | int) -> None:
        self._context = step.context
        self._source = source
        self._compiled: Expression | Template | None = None
        self._named = {source}
        if is_remote(source):
            raise JobError(f"{step.where(*keys)}: {NO_NETWORK}")
        is_path = has_image_suffix(source) or source.startswith("data:")
        if _SYNTAX.search(source) or not is_path:
            self._compiled = step.compile(expression_or_template, source, *keys)
            constants = self._compiled.tree.find_all(nodes.Const)
            self._named = {each.value for each in constants if isinstance(each.value, str)}
        elif flaw := self._flaw_for_all_rows():
            raise JobError(f"{step.where(*keys)}: {flaw}")

    def of(self, scope: RowScope) -> list[Image]:
        item = item_of(scope)
        if not self._compiled:
            return found(self._context, item, self._source, self._named)
        if self._is_absent(scope):
            return []
        return found(self._context, item, self._compiled.evaluate(scope), self._named)

    def _flaw_for_all_rows(self) -> Unusable | None:
        """A path starts from each input file's folder, so it may serve only some of them."""
        flaw = None
        for file in self._context.input_files:
            try:
                self._context.image_finder(file).find(self._source, self._named)
            except Unusable as error:
                flaw = flaw or error
            else:
                return None
        return flaw

    def _is_absent(self, scope: RowScope) -> bool:
        """Whether it is a column that this row lacks, where a table would hold null."""
        root = self._compiled.root if isinstance(self._compiled, Expression) else None
        if not isinstance(root, nodes.Name):
            return False
        try:
            scope.lookup(root.name)
        except KeyError:
            return True
        return False


class ImageList:
    """An `images` key."""

    def __init__(self, step: Step, sources: Sequence[str], *keys: str | int) -> None:
        self._sources = [
            ImageSource(step, source, *keys, "images", number)
            for number, source in enumerate(sources)
        ]

    def of(self, scope: RowScope) -> list[Image]:
        return [image for source in self._sources for image in source.of(scope)]


class ConversationImages:
    """Finds the images of one row's conversation, as its messages are read.

    `own` are those of the step's `images`. They fill the placeholders, or else the row's own do.
    """

    def __init__(self, context: Context, item: Item, own: list[Image] | None = None) -> None:
        self._context = context
        self._item = item
        self._own = own
        self._placeholders = 0
        self._fillers: list[Image] = []

    def find(self, reference: object) -> list[Image]:
        """None is a placeholder."""
        if reference is not None:
            return found(self._context, self._item, reference)
        if not self._placeholders:
            self._fillers = self._of_row() if self._own is None else self._own
        self._placeholders += 1
        return self._fillers[self._placeholders - 1 : self._placeholders]

    @property
    def unplaced(self) -> list[Image]:
        """Those of the step, unless placeholders have taken them."""
        return [] if self._placeholders else self._own or []

    def check_placeholders(self) -> None:
        """Once all messages are read. Raises `Failed`."""
        if self._placeholders != len(self._fillers):
            giver = "its `images` column has" if self._own is None else "`images` gives"
            raise Failed(
                f"its messages have {count(self._placeholders, 'image placeholder')}, "
                f"and {giver} {count(len(self._fillers), 'image')}"
            )

    def _of_row(self) -> list[Image]:
        item = self._item
        columns = filter(None, (find_column(item.names, name) for name in ("images", "image")))
        return found(self._context, item, next(filter(None, map(item.lookup, columns)), None))


def found(context: Context, item: Item, value: object, named: Collection[str] = ()) -> list[Image]:
    """Raises `Failed`."""
    try:
        return context.image_finder(item.file).find(value, named)
    except Unusable as error:
        raise Failed(str(error)) from None


def show_at_marks(messages: list[Message], images: list[Image]) -> bool:
    """Put the images in place of the user's marks, if there is one for each. Returns whether."""
    asking = [message for message in messages if message["role"] == "user"]
    marks = sum(message["content"].count(MARK) for message in asking)
    if marks != len(images) or images_of(messages):
        return False
    remaining = iter(images)
    for message in asking:
        *before, last = message["content"].split(MARK)
        if before:
            places = accumulate(map(len, before))
            message["images"] = [PlacedImage(image=next(remaining), at=at) for at in places]
            message["content"] = "".join([*before, last])
    return True


def show(message: Message, images: list[Image]) -> None:
    """Put the images before all else in the message."""
    if images:
        placed = [PlacedImage(image=image, at=0) for image in images]
        message["images"] = [*placed, *message.get("images", ())]
