"""A PDF page as the blocks that LiteParse found in it, each with its Markdown and its place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from liteparse import LayoutBlock, ParsedPage
from liteparse.types import AnnotationRect

from pipeline.documents import markdown

_LEAST_COLUMN = 0.35  # of the text's width. Anything narrower is a form's labels or a side note


@dataclass(slots=True)
class TextBlock:
    kind: str
    text: str
    left: float
    top: float
    right: float
    bottom: float


def blocks_of(page: ParsedPage) -> list[TextBlock]:
    blocks = []
    for block in page.blocks or []:
        if text := _markdown(block):
            box = block.bbox or AnnotationRect(0, 0, page.width, page.height)
            right, bottom = box.x + box.width, box.y + box.height
            blocks.append(TextBlock(block.kind, text, box.x, box.y, right, bottom))
    return blocks


def text_of(page: ParsedPage, blocks: list[TextBlock]) -> str:
    blocks = [block for block in blocks if block.text.strip()]
    layout = page.complexity and page.complexity.layout
    if blocks and layout and layout.column_count == 2:
        blocks = list(_column_by_column(blocks))
    runs = groupby(blocks, key=lambda block: block.kind == "list_item")
    texts = (("\n" if is_list else "\n\n").join(each.text for each in run) for is_list, run in runs)
    return markdown.tidy("\n\n".join(texts))


def _column_by_column(blocks: list[TextBlock]) -> Iterable[TextBlock]:
    """Where paragraphs happen to end level in both columns, the library reads across the page.

    Only a block that spans both, such as a title or a wide table, should end the left column early.
    """
    left, right = min(block.left for block in blocks), max(block.right for block in blocks)
    middle = (left + right) / 2
    for spans, group in groupby(blocks, key=lambda block: block.left < middle < block.right):
        run = list(group)
        wide = [block for block in run if block.right - block.left > _LEAST_COLUMN * (right - left)]
        if not spans and len({block.left >= middle for block in wide}) == 2:
            run.sort(key=lambda block: block.left >= middle)
        yield from run


def _markdown(block: LayoutBlock) -> str:
    text = block.text or ""
    match block.kind:
        case "heading":
            return f"{'#' * (block.level or 1)} {text}"
        case "list_item":
            return f"{'  ' * (block.level or 0)}{block.marker if block.ordered else '-'} {text}"
        case "table":
            rows = filter(None, [block.header, *(block.rows or [])])
            return markdown.table([cell.text for cell in row] for row in rows)
        case _ if block.lines:
            return "\n".join(["```", *block.lines, "```"])
        case _:
            return f"**{text}**" if block.bold and text else text
