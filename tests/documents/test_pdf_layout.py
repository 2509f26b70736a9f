import io
import random
import re
import textwrap
from collections import Counter
from itertools import count

import pytest
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import BaseDocTemplate, Frame, PageTemplate, Paragraph, Table

from pipeline.documents.readers.pdf import glyphs
from tests.documents.pdfs import GRID, PROSE, Drawn, flowed, tables_in, text_of


def test_headings_are_found_by_size_and_weight():
    text = flowed(
        "<font size=18>Ferries</font>", "<font size=13>Fares</font>", "<b>Dogs</b>", PROSE
    )
    assert text == f"# Ferries\n\n## Fares\n\n### Dogs\n\n{PROSE}"


def test_an_indent_begins_a_paragraph():
    page = Drawn()
    lines = textwrap.wrap(PROSE, 60)
    for top in 700, 700 - 12 * len(lines):
        page.put(84, top, lines[0])
        page.column(72, top - 12, lines[1:])
    assert page.read() == f"{PROSE}\n\n{PROSE}"


@pytest.mark.parametrize(
    ("marks", "wanted"),
    [("•••", "- Rope\n- Oars\n- Flares"), (["1.", "2.", "3."], "1. Rope\n\n2. Oars\n\n3. Flares")],
)
def test_a_list_is_no_table(marks, wanted):
    page = Drawn()
    page.cells([72, 96], 700, zip(marks, ["Rope", "Oars", "Flares"], strict=True), 12)
    assert page.read() == wanted


def test_code_keeps_its_lines_and_indents():
    page = Drawn()
    page.column(72, 700, textwrap.wrap(PROSE, 80))
    page.column(72, 640, ["for boat in boats:", "    moor(boat)"], font="Courier")
    assert page.read() == f"{PROSE}\n\n```\nfor boat in boats:\n    moor(boat)\n```"


def test_a_drop_cap_begins_its_word():
    page = Drawn()
    lines = textwrap.wrap(PROSE[1:], 60)
    x = page.put(72, 676, "T", 42)
    page.column(x + 2, 700, lines[:3])
    page.column(72, 664, lines[3:])
    assert page.read() == PROSE


def test_line_numbers_stay_out_of_the_text():
    page = Drawn()
    lines = textwrap.wrap(" ".join([PROSE] * 6), 60)
    page.column(72, 700, lines)
    page.column(50, 652, ["5", "10", "15", "20"], 60)
    assert page.read().split() == PROSE.split() * 6


def test_columns_that_are_drawn_line_by_line():
    page = Drawn()
    lines = textwrap.wrap(" ".join([PROSE] * 4), 46)[:20]
    page.cells([72, 320], 700, zip(lines[:10], lines[10:], strict=True), 12)
    assert page.read().split() == " ".join(lines).split()


def test_a_paragraph_goes_on_in_the_next_column():
    page = Drawn()
    lines = textwrap.wrap(PROSE, 40)
    page.column(72, 700, lines[:3])
    page.column(320, 700, lines[3:])
    assert page.read() == PROSE


def test_lines_set_to_the_right_keep_their_places():
    page = Drawn()
    words = [f"Line{n}." for n in range(14)]
    for at, word in enumerate(words):
        page.put(400 if at in (1, 12) else 72, 700 - 20 * at, word)
    assert page.read().split() == words


def random_article(chance):
    """A PDF of columns, headings, paragraphs and tables, with its words and its tables' rows."""
    numbers = count()
    words = []

    def phrase(length):
        own = [f"{'wave'[: chance.randint(1, 4)]}{next(numbers)}" for _ in range(length)]
        words.extend(own)
        return " ".join(own)

    columns = chance.randint(1, 3)
    size = chance.choice([8, 9, 10, 11])
    font = chance.choice(["Helvetica", "Times-Roman"])
    body = ParagraphStyle("body", fontName=font, fontSize=size, spaceAfter=size)
    body.leading = size * chance.uniform(1.15, 1.5)
    body.alignment = chance.choice([0, 4])  # ragged or justified
    heading = ParagraphStyle("heading", body, fontSize=size + 3, leading=size + 6)
    story = []
    rows = []
    for _ in range(chance.randint(3, 9)):
        if chance.random() < 0.3:
            story.append(Paragraph(phrase(2), heading))
        story.append(Paragraph(phrase(chance.randint(25, 90)) + ".", body))
        if chance.random() < 0.4:
            width = chance.randint(2, 6 - columns)
            cells = [[phrase(1) for _ in range(width)] for _ in range(chance.randint(3, 6))]
            style = [("FONT", (0, 0), (-1, -1), font, size), *chance.choice([GRID, []])]
            story.append(Table(cells, style=style, splitByRow=0, spaceAfter=size))
            rows += cells
    gutter = chance.uniform(14, 30)
    width = (520 + gutter) / columns
    frames = [Frame(40 + width * at, 200, width - gutter, 560, 0, 0, 0, 0) for at in range(columns)]
    BaseDocTemplate(file := io.BytesIO(), pageTemplates=[PageTemplate(frames=frames)]).build(story)
    return file.getvalue(), words, rows


@pytest.mark.parametrize("seed", range(40))
def test_any_article_has_each_word_once_in_order_and_each_row_whole(seed):
    content, words, rows = random_article(random.Random(seed))
    text = text_of(content)
    assert re.findall(r"\w+", text) == words
    found = [row for table in tables_in(text) for row in table]
    assert found == rows


@pytest.mark.parametrize("seed", range(40))
def test_scattered_text_and_rules_lose_no_glyph(seed, monkeypatch):
    monkeypatch.setattr(glyphs, "_OVERPRINT", 0)  # a letter may fall on its twin by chance
    chance = random.Random(seed)
    page = Drawn()
    drawn = Counter()
    reach = chance.choice([60, 200, 400])
    for _ in range(chance.randint(1, 120)):
        text = "".join(chance.choices("abcdefgABCDEFG", k=chance.randint(1, 6)))
        text += chance.choice(["", "", ".", "-", " 1", ")"])
        x, y = (100 + chance.uniform(0, reach) for _ in "xy")
        page.put(
            x, y, text, chance.choice([5, 7, 10, 10, 18]), angle=chance.choice([0] * 9 + [90, 33])
        )
        drawn.update(filter(str.isalpha, text))
    for _ in range(chance.randint(0, 30)):
        x, y, length = (chance.uniform(0, reach) for _ in range(3))
        across, up = chance.choice([(length, 0), (0, length)])
        page.line(100 + x, 100 + y, 100 + x + across, 100 + y + up)
    assert not drawn - Counter(page.read())
