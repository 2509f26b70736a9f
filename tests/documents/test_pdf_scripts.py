"""Scripts other than Latin. Right-to-left text is drawn as it is seen, from the left."""

# ruff: noqa: RUF001

import pytest
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont

from tests.documents.pdfs import Drawn, tables_in


def seen(*pieces):
    """The glyphs from the left, of pieces in reading order. A list runs forward."""
    runs = (piece[0] if isinstance(piece, list) else piece[::-1] for piece in reversed(pieces))
    return [glyph for run in runs for glyph in run]


def line(page, y, glyphs, right=500):
    page.glyphs(right - 5 * len(glyphs), y, glyphs)


@pytest.mark.parametrize(
    "pieces",
    [
        ("המחיר הוא ", ["1,250.50"], " שקלים"),
        ("עלייה של ", ["15%"], " בשנת ", ["2024"], "."),
        ("אני לומד ", ["Windows 11"], " כל היום."),
        ("בין ", ["2-6"], " שבועות"),
        ("הטמפרטורה ", ["-5"], " מעלות"),
        ("הטמפרטורה -", ["5"], " מעלות"),
        ("נולד ב-", ["1990"], " בחיפה"),
        ("המחיר (כולל מס) גבוה",),
        ("السعر ", ["١٢٣٫٥"], " دينار"),
        ("من ", ["2"], "-", ["6"], " أسابيع"),
        ("التاريخ ", ["2024/03/15"], " فقط"),
        (["1"], "- البند الأول"),
        ("ملف (", ["PDF"], ") جديد وكبير"),
    ],
)
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_a_line_that_runs_from_the_right(pieces, is_mirrored):
    page = Drawn()
    mirror = str.maketrans("()", ")(") if is_mirrored else {}
    line(page, 700, [glyph.translate(mirror) for glyph in seen(*pieces)])
    assert page.read() == "".join("".join(piece) for piece in pieces)


@pytest.mark.parametrize("ligature", ["لا", "\ufefc"])
def test_a_ligature_keeps_its_letters_in_order(ligature):
    page = Drawn()
    line(page, 700, [*seen("م عليكم"), ligature, "س"])
    assert page.read() == "سلام عليكم"


def test_a_vowel_sign_follows_its_letter():
    page = Drawn()
    page.glyphs(100, 700, seen("كتب"))
    page.glyphs(110, 702, "\u064e")
    assert page.read() == "ك\u064eتب"


def test_hebrew_words_in_an_english_sentence():
    page = Drawn()
    page.glyphs(72, 700, [*"The words ", *seen("שלום עולם"), *" greet 12 people."])
    assert page.read() == "The words שלום עולם greet 12 people."


def test_a_table_is_read_from_the_right():
    page = Drawn()
    rows = [["עיר", "מחיר", "שינוי"], ["חיפה", "1,200", "-4"], ["אילת", "950", "-2.5"]]
    drawn = [[seen(cell) for cell in rows[0]], [seen("חיפה"), "1,200", "4-"]]
    drawn.append([seen("אילת"), "950", "-2.5"])
    for at, row in enumerate(drawn):
        for right, cell in zip((500, 400, 300), row, strict=True):
            line(page, 700 - 16 * at, cell, right)
    assert tables_in(page.read()) == [rows]


def test_the_right_column_comes_first():
    page = Drawn()
    texts = {540: "הטור הראשון נמצא בצד ימין של הדף", 280: "והטור השני נמצא בצד שמאל של הדף"}
    for right, text in texts.items():
        for at in range(10):
            line(page, 700 - 12 * at, seen(text), right)
    assert page.read().split() == [word for text in texts.values() for word in text.split() * 10]


@pytest.mark.parametrize("beside", ["", "שלום"])
@pytest.mark.parametrize(
    "glyphs",
    [
        [*"요금은 12,000원입니다."],
        ["हि", "न्", "दी", " ", "में", " ", "क्षे", "त्र", *" 250"],
        ["น้ำ", "ที่", "นี่", *"ราคา 25 บาท"],
        ["𝑥", *" = 2"],
    ],
)
def test_a_script_that_runs_from_the_left(glyphs, beside):
    page = Drawn()
    page.glyphs(72, 700, glyphs)
    page.glyphs(72, 600, seen(beside))
    assert page.read() == f"{''.join(glyphs)}\n\n{beside}".strip()


@pytest.mark.parametrize(
    ("first", "space", "second"),
    [
        ("船は毎朝六時に港", "", "を出ます。"),
        ("ราคาบาทและ", "", "ราคา"),
        ("배는 매일 아침", " ", "떠납니다."),
    ],
)
def test_lines_are_joined_as_their_script_is_spaced(first, space, second):
    page = Drawn()
    page.glyphs(72, 700, first)
    page.glyphs(72, 688, second)
    assert page.read() == first + space + second


def test_lines_that_run_down_in_a_vertical_font():
    registerFont(UnicodeCIDFont("HeiseiMin-W3", isVertical=True))
    lines = ["フェリーは毎朝六時に港を出", "ます。料金は「大人」千円で", "す。"]
    page = Drawn()
    for at, text in enumerate(lines):
        page.put(500 - 16 * at, 700, text, font="HeiseiMin-W3")
    assert page.read() == "".join(lines)


def test_lines_that_run_down_letter_by_letter_with_a_level_number():
    lines = [[*"フェリーは令和", "12", *"年に"], [*"港を出ます。料金は千"], ["円"]]
    page = Drawn()
    for across, cells in enumerate(lines):
        for down, cell in enumerate(cells):
            page.glyphs(500 - 16 * across - 2.5 * len(cell), 700 - 10 * down, cell)
    assert page.read() == "フェリーは令和12年に港を出ます。料金は千円"
