import io
import re

import docx
import pptx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import (
    BaseDocTemplate,
    Frame,
    PageTemplate,
    Paragraph,
    SimpleDocTemplate,
    Table,
)

from pipeline.feedback.errors import JobError, RunError
from tests.documents.samples import SCAN, pdf, saved, word, workbook
from tests.inputs.helpers import read, source

pytestmark = pytest.mark.usefixtures("extracted")

FEES = [["Port", "Depth", "Fee"], ["Aster", "12", "40"], ["Brine", "9", "35"]]
FEES_ROWS = "| Aster | 12 | 40 |\n| Brine | 9 | 35 |"


def text_of(folder, name, content, **spec):
    (row,) = read(folder, name, content, **spec)
    assert list(row) == ["text", "path"] and row["path"] == name
    return row["text"]


def body(page, lines=20):
    return [
        (72, 690 - 14 * n, f"Line {n} of sheet {page} says the boat is late.") for n in range(lines)
    ]


def test_a_paper_is_read_column_by_column_with_its_headings_and_table(tmp_path):
    styles, story = getSampleStyleSheet(), []
    for n in range(12):
        words = " ".join(f"w{60 * n + k}" for k in range(60))
        story += [Paragraph(f"Topic {chr(65 + n)}", styles["Heading2"]), Paragraph(words)]
    story.insert(2, Table(FEES, style=[("GRID", (0, 0), (-1, -1), 1, "black")], spaceBefore=20))
    columns = [Frame(x, 200, 220, 560) for x in (60, 310)]
    template = PageTemplate(frames=columns, onPage=lambda c, _: c.drawString(400, 800, "Journal"))
    BaseDocTemplate(file := io.BytesIO(), pageTemplates=[template]).build(story)
    text = text_of(tmp_path, "a.pdf", file.getvalue())
    assert re.findall(r"w(\d+)", text) == [str(n) for n in range(720)]
    assert re.findall(r"(?m)^#+ Topic (.)$", text) == list("ABCDEFGHIJKL")
    assert FEES_ROWS in text and "Journal" not in text


def test_a_gap_across_both_columns_does_not_end_the_first(tmp_path):
    def paragraph(x, top, name):
        text = f"{name} is a line that fills the width of its column."
        return [(x, top - 14 * n, text) for n in range(12)]

    places = (60, 700, "Alpha"), (60, 440, "Bravo"), (330, 700, "Charlie"), (330, 440, "Delta")
    text = text_of(tmp_path, "a.pdf", pdf([line for place in places for line in paragraph(*place)]))
    assert [*dict.fromkeys(re.findall(r"(\w+) is", text))] == [name for *_, name in places]


def test_running_headers_go_and_lines_that_only_look_alike_stay(tmp_path):
    def page(n):
        header = "Harbour accounts" if n % 2 else "Third quarter"
        margins = [(72, 765, header, 9), (280, 30, f"Page {n + 7} of 200", 9)]
        return [*margins, (72, 725, f"Question {n}"), *body(n, lines=46)]

    # One more page than a batch holds, which must not be left to itself.
    rows = read(tmp_path, "a.pdf", pdf(*map(page, range(1, 62))), pages=True)
    assert [row["page"] for row in rows] == list(range(1, 62))
    for n, row in enumerate(rows, 1):
        wanted = [f"Question {n}", *(text for _, _, text in body(n, lines=46))]
        assert row["text"].lstrip("# ").split() == " ".join(wanted).split()


def test_a_long_table_keeps_its_header_on_each_page(tmp_path):
    rows = [FEES[0], *([f"Port {n}", f"{n} m", "free"] for n in range(40))]
    grid = [("GRID", (0, 0), (-1, -1), 1, "black")]
    SimpleDocTemplate(file := io.BytesIO()).build([Table(rows, 120, 30, grid, repeatRows=1)])
    pages = read(tmp_path, "a.pdf", file.getvalue(), pages=True)
    assert [page["text"].split("\n")[0] for page in pages] == ["| Port | Depth | Fee |"] * 2


@pytest.mark.parametrize("line", ["This is page {}.", "Marker {} here", "The same words"])
def test_a_page_keeps_its_only_line(tmp_path, line):
    lines = [line.format(n) for n in range(1, 5)]
    assert [row["text"] for row in read(tmp_path, "a.pdf", pdf(*lines), pages=True)] == lines


def test_a_long_pdf_is_not_cut_short(tmp_path):
    rows = read(tmp_path, "a.pdf", pdf(*(f"Text {n}." for n in range(1, 1003))), pages=True)
    assert len(rows) == 1002 and rows[-1] == {"text": "Text 1002.", "path": "a.pdf", "page": 1002}


def test_pages_keep_their_numbers_past_a_blank_and_a_scanned_one(tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf("First.", [], SCAN, "Fourth."))
    found = source(tmp_path, path=tmp_path / "a.pdf", pages=True)
    first, scanned, fourth = found.rows()
    assert [(row.line, row.columns["page"]) for row in (first, fourth)] == [(1, 1), (4, 4)]
    assert scanned.line == 3 and "scanned" in scanned.error


def test_a_word_file_has_its_changes_accepted(tmp_path):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Running header"
    document.add_heading("Fees", 2)
    paragraph = document.add_paragraph("Boats pay ")._p
    for tag, inner, text in ("del", "delText", "weekly"), ("ins", "t", "daily"):
        run = f"<w:r><w:{inner}>{text}</w:{inner}></w:r>"
        paragraph.append(parse_xml(f'<w:{tag} {nsdecls("w")} w:id="1">{run}</w:{tag}>'))
    for row, texts in zip(document.add_table(3, 3).rows, FEES, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text
    assert text_of(tmp_path, "a.docx", saved(document.save)) == (
        f"## Fees\n\nBoats pay daily\n\n| Port | Depth | Fee |\n| --- | --- | --- |\n{FEES_ROWS}"
    )


def test_a_slide_is_read_from_its_title_down(tmp_path):
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[6])
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.add_group_shape().shapes.add_textbox(0, 900, 9, 9).text = "Lowest"
    data = CategoryChartData()
    data.categories = ["May"]
    data.add_series("Boats", [7])
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 500, 9, 9, data)
    slide.shapes.add_table(1, 2, 0, 100, 9, 9).table.cell(0, 0).text = "a|b"
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "Fees", "Speak up"
    chart = "|  | Boats |\n| --- | --- |\n| May | 7 |"
    text = f"# Fees\n\n| a\\|b |  |\n| --- | --- |\n\n{chart}\n\nLowest\n\nNotes: Speak up"
    rows = read(tmp_path, "a.pptx", saved(deck.save), pages=True)
    assert rows == [{"text": text, "path": "a.pptx", "page": 2}]


@pytest.mark.parametrize(
    "around",
    [
        "<nav>Home</nav><main>{}</main><p>Elsewhere</p>",
        "<header>Site</header><article>{}</article><aside>More</aside><footer>Small</footer>",
        '<div id="top-menu"><a href=/>Home</a></div><div class="with sidebar">{}</div>',
        "<ul><li><a href=a>A<li><a href=b>B</a><li><a href=c>C</a></ul>{}<p class=footer>Small",
        "<table><tr><td hidden>Unseen<td>{}</table><!-- comment --><style>p {{}}</style>",
    ],
)
def test_a_web_page_loses_the_site_around_it(tmp_path, around):
    content = """<h1>Tides</h1><script>track()</script><p>High water is
        at <a href="/noon">noon</a>.<p class="menu-item">Fish soup
        <table><tr><th>Port<th>Fee<tr><td rowspan=2>Aster<td>4|5<tr><td>6</table>"""
    assert text_of(tmp_path, "a.html", around.format(content)) == (
        "# Tides\n\nHigh water is at noon.\n\nFish soup\n\n"
        "| Port | Fee |\n| --- | --- |\n| Aster | 4\\|5 |\n| Aster | 6 |"
    )


@pytest.mark.parametrize(
    ("declared", "encoding", "spec"),
    [
        ("<meta charset=iso-8859-1>", "cp1252", {}),
        ("<meta charset=iso-8859-1>", "utf-8", {}),
        ("", "utf-16", {}),
        ("", "mac-roman", {"encoding": "mac-roman"}),
    ],
)
def test_a_web_page_is_decoded(tmp_path, declared, encoding, spec):
    page = f"{declared}<title>Menu</title><p>Café for €3".encode(encoding)
    assert text_of(tmp_path, "a.htm", page, **spec) == "# Menu\n\nCafé for €3"


LOCKED = b"\xd0\xcf\x11\xe0" + bytes(500) + "EncryptedPackage".encode("utf-16-le")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", lambda: pdf(SCAN, SCAN), "scanned"),
        ("a.pdf", lambda: pdf("Secret.", encrypt="word"), "encrypted"),
        ("a.pdf", lambda: pdf("Cut short.")[:300], "damaged"),
        ("a.pdf", lambda: word("Misnamed."), "damaged"),
        ("a.pdf", lambda: b"", "empty"),
        ("a.docx", lambda: LOCKED, "encrypted"),
        ("a.pptx", lambda: LOCKED[:500], "older format"),
        ("a.docx", lambda: word("Cut short.")[:3000], "damaged"),
        ("a.docx", lambda: word(" "), "no text"),
        ("a.pptx", lambda: word("Misnamed."), "damaged"),
        ("a.html", lambda: "<p>Café au lait".encode("cp1252"), "input.encoding"),
        ("a.html", lambda: b"<script>draw()</script>", "no text"),
    ],
)
def test_a_bad_file_is_rejected_alone_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(JobError, match=f"{name}: .*{cause}"):
        read(tmp_path, name, content())
    (tmp_path / "b.html").write_text("<p>Sound")
    bad, good = source(tmp_path, path=tmp_path).rows()
    assert cause in bad.error and good.columns["text"] == "Sound"


def test_a_bad_workbook_stops_the_job_among_other_files_too(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(LOCKED[:500])
    (tmp_path / "b.html").write_text("<p>Sound")
    with pytest.raises(JobError, match=r"a\.xlsx: .*older format"):
        list(source(tmp_path, path=tmp_path).rows())


def test_an_empty_workbook_loses_no_row_and_so_stops_nothing(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(saved(workbook(Data=[]).save))
    (tmp_path / "b.txt").write_text("Sound")
    empty, _ = source(tmp_path, path=tmp_path).rows()
    assert empty.error == "it holds no text"


def test_a_document_that_is_replaced_while_it_is_read_is_not_stored(tmp_path, monkeypatch):
    def read_another(process, task, timeout):
        task.path.write_text("<p>Other")
        yield []

    monkeypatch.setattr("pipeline.documents.extractions.ReaderProcess.read", read_another)
    with pytest.raises(RunError, match="changed while it was read"):
        read(tmp_path, "a.html", "<p>First")


def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.documents.readers.office.package.MAX_UNPACKED", 2 * 2**20)
    assert read(tmp_path, "a.docx", word("a" * 2**19))
    with pytest.raises(JobError, match="unpacks to 3 MiB, past the limit of 2 MiB"):
        read(tmp_path, "a.docx", word("a" * 3 * 2**20))
