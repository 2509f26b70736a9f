"""HTML as Markdown, by markdownify. Tables are laid out here, since it ignores `rowspan`."""

from bs4 import Tag
from markdownify import MarkdownConverter

from pipeline.documents import markdown

_WIDEST_SPAN = 100


def to_markdown(content: Tag) -> str:
    # Old pages and emails place their columns with a table, which Markdown would put on one line.
    for table in content.select("table[role=presentation], table:has(table, h1, h2, h3, pre)"):
        for tag in table.find_all(["thead", "tbody", "tfoot", "tr", "td", "th"]):
            if tag.find_parent("table") is table:
                tag.name = "div"
        table.name = "div"
    return markdown.tidy(_Converter().convert_soup(content).replace("\xa0", " "))


class _Converter(MarkdownConverter):
    """The library converts an element's children first, so cells are known before their table."""

    def __init__(self) -> None:
        super().__init__(
            heading_style="atx",
            bullets="-",
            strip=["a"],
            wrap=True,  # with no width, this joins the lines of the page's source
            wrap_width=None,
            escape_underscores=False,
            escape_asterisks=False,
        )
        self._cells: dict[int, str] = {}  # by identity, since tags compare by their content

    def convert_td(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        self._cells[id(el)] = text
        return f"{text} "

    convert_th = convert_td

    def convert_tr(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return f"{text}\n"

    def convert_table(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        rows = [row.find_all(["td", "th"]) for row in el.find_all("tr")]
        grid: list[dict[int, str]] = [{} for _ in rows]
        for top, cells in enumerate(rows):
            left = 0
            for cell in cells:
                while left in grid[top]:
                    left += 1
                for row in grid[top : top + _span(cell, "rowspan")]:
                    row |= dict.fromkeys(range(left, left + _span(cell, "colspan")), "")
                    row[left] = self._cells.get(id(cell), "")
        width = max((column + 1 for row in grid for column in row), default=0)
        if width < 2:  # a box around some text
            return f"\n\n{text}\n\n"
        lines = ([row.get(column, "") for column in range(width)] for row in grid)
        table = markdown.table(line for line in lines if "".join(line).strip())
        return f"\n\n{el.caption.get_text().strip() if el.caption else ''}\n\n{table}\n\n"


def _span(cell: Tag, attribute: str) -> int:
    value = str(cell.get(attribute)).strip()[:9]
    return min(max(int(value), 1), _WIDEST_SPAN) if value.isdecimal() else 1
