import pptx
import pytest

from tests.documents import office
from tests.documents.office import XMLNS, alternatives, chart, numbers, points, words
from tests.documents.samples import edited, saved

pytestmark = pytest.mark.usefixtures("extracted")

SLIDE = "ppt/slides/slide1.xml"
FISH = words("tx", "Tonnes") + words("cat", "Cod", "Ling")


def run(text, look="", fonts=""):
    return f"<a:r><a:rPr {look}>{fonts}</a:rPr><a:t>{text}</a:t></a:r>"


def paragraph(*runs):
    return f"<a:p>{''.join(each if each.startswith('<') else run(each) for each in runs)}</a:p>"


def box(*paragraphs, hidden=0, placeholder=""):
    return (
        f'<p:sp><p:nvSpPr><p:cNvPr hidden="{hidden}"/><p:nvPr>{placeholder}</p:nvPr></p:nvSpPr>'
        f"<p:txBody>{''.join(paragraphs)}</p:txBody></p:sp>"
    )


def frame(content):
    graphic = f"<a:graphic><a:graphicData>{content}</a:graphicData></a:graphic>"
    return f"<p:graphicFrame>{graphic}</p:graphicFrame>"


def deck(*shapes, **linked):
    blank = pptx.Presentation()
    blank.slides.add_slide(blank.slide_layouts[1])
    group = f"<p:grpSp {XMLNS}>{''.join(shapes)}</p:grpSp></p:spTree>"
    content = edited(saved(blank.save), SLIDE, b"</p:spTree>", group.encode())
    return office.linking(content, SLIDE, **linked)


@pytest.fixture
def read(tmp_path):
    """Gives a deck's text and notices."""

    def read(content):
        (only,), notices = office.opened(tmp_path, "a.pptx", content)
        return only.columns["text"], notices

    return read


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (["10", run("9", 'baseline="30000"'), " cells"], "10⁹ cells"),
        (["10", run("-", 'baseline="30%"'), run("3", 'baseline="40000" b="1"')], "10⁻³"),
        (["CO", run("2", 'baseline="-25000"'), run("5", 'baseline="0"')], "CO₂5"),
        (["2", run("n", 'baseline="30000"'), run(" ways", 'baseline="1000"')], "2^{n} ways"),
        (["5 ", run("m", fonts='<a:latin typeface="Symbol"/>'), "g"], "5 μg"),
        ([run("5 \uf06dg", fonts='<a:sym typeface="Symbol"/>')], "5 μg"),
        ([run("Holm \uf0e0 Skerry", fonts='<a:sym typeface="Wingdings"/>')], "Holm → Skerry"),
        (["2\xad6 or 2\u20116 har\xadbours"], "2-6 or 2\u20116 harbours"),
        ([run("40", 'strike="sngStrike"'), "35"], "~~40~~35"),
        (["2", "<a:br/>", "6"], "2 6"),
    ],
)
def test_text_is_read_as_it_is_drawn_in_boxes_tables_and_notes(read, runs, text):
    content = paragraph(*runs)
    table = frame(f"<a:tbl><a:tr><a:tc><a:txBody>{content}</a:txBody></a:tc></a:tr></a:tbl>")
    notes = f"<p:notes {XMLNS}>{box(content)}</p:notes>"
    found, notices = read(deck(box(content), table, notesSlide=notes))
    assert found.split() == f"{text} | {text} | | --- | Notes: {text}".split() and not notices


def test_a_placeholder_has_the_font_of_its_layout(read):
    content = deck(box(paragraph("ü"), placeholder='<p:ph idx="1"/>'))
    ticks = b'<a:lvl1pPr><a:defRPr><a:latin typeface="Wingdings"/></a:defRPr></a:lvl1pPr>'
    layout = "ppt/slideLayouts/slideLayout2.xml"
    content = edited(content, layout, b"<a:lstStyle/>", b"<a:lstStyle>%s</a:lstStyle>" % ticks)
    assert read(content) == ("✓", "")


@pytest.mark.parametrize(
    ("equation", "text"),
    [
        (office.THREE_QUARTERS, r"$\frac{3}{4}$"),
        (f"<m:oMathPara>{office.THREE_QUARTERS}</m:oMathPara>", r"$\frac{3}{4}$"),
        ("<m:oMath><m:r><a:rPr/><m:t>2\U0001d45f</m:t></m:r></m:oMath>", "$2r$"),
        ("<m:oMath/>", ""),
    ],
)
def test_an_equation_is_read_with_the_text_beside_it(read, equation, text):
    new = box(paragraph("Measure first."), paragraph("It is ", f"<a14:m>{equation}</a14:m>"))
    content = deck(alternatives("a14", new, box(paragraph(" "))))
    assert read(content) == (f"Measure first.\nIt is {text}".strip(), "")


def test_what_only_a_newer_version_can_show_gives_its_stand_in(read):
    content = deck(alternatives("future", box(paragraph("New")), box(paragraph("Old"))))
    assert read(content) == ("Old", "")


def test_hidden_shapes_and_covered_cells_are_left_out(read):
    cells = f'<a:tc>{paragraph("Fees")}</a:tc><a:tc hMerge="1">{paragraph("Old")}</a:tc>'
    content = deck(
        box(paragraph("Severn"), hidden=1), frame(f"<a:tbl><a:tr>{cells}</a:tr></a:tbl>")
    )
    assert read(content) == ("| Fees |  |\n| --- | --- |", "")


def test_a_hidden_slide_is_read_with_a_warning(read):
    content = edited(deck(box(paragraph("Spare"))), SLIDE, b"<p:sld ", b'<p:sld show="0" ')
    text, notices = read(content)
    assert text == "Spare" and "hidden" in notices


@pytest.mark.parametrize(
    ("figures", "rows"),
    [
        (chart(FISH + numbers("val", 41, "#N/A")), [" | Tonnes", "Cod | 41", "Ling | #N/A"]),
        (chart(FISH + numbers("val", None, 17)), [" | Tonnes", "Cod | ", "Ling | 17"]),
        (
            chart(FISH + numbers("val", "4.4000000000000004", 2), kind="pie3DChart"),
            [" | Tonnes", "Cod | 4.4", "Ling | 2"],
        ),
        (
            chart(FISH + numbers("val", 41, 17, shown="Standard")),
            [" | Tonnes", "Cod | 41", "Ling | 17"],
        ),
        (
            chart(numbers("cat", 45323, shown="d/m/yy") + numbers("val", 7)),
            [" | Value", "2024-02-01 | 7"],
        ),
        (
            chart(numbers("xVal", 1.5) + numbers("yVal", 7), kind="scatterChart"),
            [" | Value", "1.5 | 7"],
        ),
        (
            chart(
                f"<c:cat><c:lvl>{points(['May', 'June'])}</c:lvl><c:lvl>{points([2024])}</c:lvl>"
                f"</c:cat>{numbers('val', 7, 8)}"
            ),
            [" |  | Value", "2024 | May | 7", "2024 | June | 8"],
        ),
        (
            f'<cx:chartSpace {XMLNS}><cx:data id="0"><cx:strDim><cx:lvl><cx:pt idx="0">Cod</cx:pt>'
            '</cx:lvl></cx:strDim><cx:numDim><cx:lvl><cx:pt idx="0">41</cx:pt></cx:lvl></cx:numDim>'
            '</cx:data><cx:series><cx:dataId val="0"/></cx:series></cx:chartSpace>',
            [" | Value", "Cod | 41"],
        ),
    ],
)
def test_a_chart_gives_its_figures(read, figures, rows):
    text, notices = read(deck(frame(office.CHART_LINK), chart=figures))
    assert [line[2:-2] for line in text.split("\n") if "---" not in line] == rows and not notices


def test_a_chart_keeps_its_title_and_the_unit_on_its_axis(read):
    axes = (
        '<c:axId val="1"/><c:axId val="2"/></c:barChart><c:valAx><c:axId val="2"/><c:scaling/>'
        f"<c:title>{paragraph('thousands')}</c:title></c:valAx>"
    )
    figures = chart(FISH + numbers("val", 41, 17), title="Catch").replace("</c:barChart>", axes)
    text, _ = read(deck(frame(office.CHART_LINK), chart=figures))
    assert text.startswith("**Catch**\n\n|  | Tonnes (thousands) |\n")


def test_smartart_is_read_as_its_outline(read):
    content = deck(frame(office.SMARTART_LINK), diagramData=office.smartart())
    assert read(content) == ("- Fish\n  - Cod\n  - Ling", "")


@pytest.mark.parametrize(
    ("shape", "notice"),
    [
        (frame('<p:oleObj progId="Excel.Sheet.12"/>'), "(Excel.Sheet.12) is left out"),
        (frame(office.CHART_LINK), "a chart's figures are left out"),
        (frame(office.SMARTART_LINK), "SmartArt diagram is left out"),
        (box(paragraph(run("\uf041", fonts='<a:sym typeface="Tidal"/>'))), "symbol"),
    ],
)
def test_what_cannot_be_read_is_told_of_and_costs_nothing_else(read, shape, notice):
    uncached = chart(FISH + "<c:val><c:numRef/></c:val>")
    text, notices = read(deck(box(paragraph("Fees")), shape, chart=uncached))
    assert text.startswith("Fees") and notice in notices
