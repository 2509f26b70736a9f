import pytest

from pipeline.feedback.errors import JobError
from tests.documents import office
from tests.documents.office import XMLNS, alternatives, numbers, words
from tests.documents.samples import edited, word

pytestmark = pytest.mark.usefixtures("extracted")

RAISED = '<w:vertAlign w:val="superscript"/>'
LOWERED = '<w:vertAlign w:val="subscript"/>'
HIDDEN = "<w:vanish/>"
SYMBOL = '<w:rFonts w:ascii="Symbol" w:hAnsi="Symbol"/>'
BLANK = word("here")


def run(content, look=""):
    if not content.startswith("<"):
        content = f'<w:t xml:space="preserve">{content}</w:t>'
    return f"<w:r><w:rPr>{look}</w:rPr>{content}</w:r>"


def paragraph(*runs, look=""):
    content = "".join(each if each.startswith("<") else run(each) for each in runs)
    return f"<w:p><w:pPr>{look}</w:pPr>{content}</w:p>"


def row(*cells):
    return "<w:tr>" + "".join(f"<w:tc>{cell}</w:tc>" for cell in cells) + "</w:tr>"


def style(name, look="", based_on="", kind="character"):
    return (
        f'<w:style w:type="{kind}" w:styleId="{name}"><w:name w:val="{name}"/>'
        f'<w:basedOn w:val="{based_on}"/><w:rPr>{look}</w:rPr></w:style>'
    )


def styled(name):
    return f'<w:rStyle w:val="{name}"/>'


def moved(half_points):
    return f'<w:position w:val="{half_points}"/>'


def field(code, form="", result=None):
    shown = "" if result is None else run('<w:fldChar w:fldCharType="separate"/>') + result
    return (
        run(f'<w:fldChar w:fldCharType="begin"><w:ffData>{form}</w:ffData></w:fldChar>')
        + run(f"<w:instrText> {code} </w:instrText>")
        + shown
        + run('<w:fldChar w:fldCharType="end"/>')
    )


def control(content, kind=""):
    return f"<w:sdt><w:sdtPr>{kind}</w:sdtPr><w:sdtContent>{content}</w:sdtContent></w:sdt>"


def drawing(content, placed="inline", hidden=0):
    return (
        f'<w:drawing><wp:{placed}><wp:docPr id="1" name="" hidden="{hidden}"/><a:graphic>'
        f"<a:graphicData>{content}</a:graphicData></a:graphic></wp:{placed}></w:drawing>"
    )


def text_box(*runs, **placing):
    content = f"<w:txbxContent>{paragraph(*runs)}</w:txbxContent>"
    new = drawing(f"<wps:wsp><wps:txbx>{content}</wps:txbx></wps:wsp>", **placing)
    old = f"<w:pict><v:shape><v:textbox>{content}</v:textbox></v:shape></w:pict>"
    return run(alternatives("wps", new, old))


def document(*blocks, styles="", **linked):
    body = f"<w:sdt {XMLNS}><w:sdtContent>{''.join(blocks)}</w:sdtContent></w:sdt>"
    content = edited(
        BLANK, "word/document.xml", b"<w:p><w:r><w:t>here</w:t></w:r></w:p>", body.encode()
    )
    content = edited(content, "word/styles.xml", b"</w:styles>", f"{styles}</w:styles>".encode())
    return office.linking(content, "word/document.xml", **linked)


@pytest.fixture
def read(tmp_path):
    """Gives a document's text and notices."""

    def read(*blocks, **members):
        (only,), notices = office.opened(tmp_path, "a.docx", document(*blocks, **members))
        return only.columns["text"], notices

    return read


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (["10", run("6", RAISED), " litres"], "10⁶ litres"),
        (["10", run("-", RAISED), run("1", RAISED + "<w:b/>"), run("2 ", RAISED), "m"], "10⁻¹² m"),
        (["H", run("2", LOWERED), "O"], "H₂O"),
        (["V", run("max", LOWERED), " = 2", run("n+1", RAISED)], "V_{max} = 2^{n+1}"),
        (["SO", run("4", LOWERED), run("2-", RAISED)], "SO₄²⁻"),
        ([run("3", RAISED), "/", run("8", LOWERED)], "3/8"),
        (["10", f'<w:hyperlink w:anchor="a">{run("6", RAISED)}</w:hyperlink>'], "10⁶"),
        (["10", f"<w:ins>{run('6', RAISED)}</w:ins>"], "10⁶"),
        (["10", field("REF a", result=run("6", RAISED))], "10⁶"),
        (["10", run("<w:noBreakHyphen/><w:t>6</w:t>", RAISED)], "10⁻⁶"),
        (["10", run("6", moved(8)), " CO", run("2", moved("-3pt"))], "10⁶ CO₂"),
        (["10", run("6", moved(1))], "106"),
        (["Over ", run("the", moved(-4)), " bar"], "Over the bar"),
        (["1", run("st", RAISED), " sales ", run("(a)", RAISED)], "1st sales (a)"),
        ([run("All in small print", RAISED)], "All in small print"),
        ([run("Total", LOWERED)], "Total"),
    ],
)
def test_raised_and_lowered_text_keeps_its_meaning(read, runs, text):
    assert read(paragraph(*runs)) == (text, "")


def test_a_style_raises_text_unless_the_run_says_otherwise(read):
    styles = style("Up", RAISED) + style("Power", based_on="Up")
    level = run("7", styled("Up") + '<w:vertAlign w:val="baseline"/>')
    runs = "10", run("6", styled("Power")), " 1", level
    assert read(paragraph(*runs), styles=styles) == ("10⁶ 17", "")


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (["2", run("<w:noBreakHyphen/>"), "6 weeks"], "2-6 weeks"),
        ([run("<w:t>2</w:t><w:noBreakHyphen/><w:t>6</w:t>")], "2-6"),
        (["har", run("<w:softHyphen/>"), "bour ma\xadster"], "harbour master"),
        (["2\xad6 weeks"], "2-6 weeks"),
        (["2", run("\xad"), "6 weeks"], "2-6 weeks"),
        (["2", run("<w:ptab/>"), "6", run("<w:tab/>"), "7"], "2 6 7"),
        (["5 ", run('<w:sym w:font="Symbol" w:char="F06D"/>'), "g"], "5 μg"),
        (["5 ", run('<w:sym w:font="Symbol" w:char="00B1"/>'), " 1"], "5 ± 1"),
        (["Paid ", run('<w:sym w:font="Wingdings" w:char="F0FC"/>')], "Paid ✓"),
        (["5 ", run('<w:sym w:font="Arial" w:char="2126"/>')], "5 \u2126"),
        (["5 ", run("m", SYMBOL), "g ", run("\uf0b3", SYMBOL), " 2"], "5 μg ≥ 2"),
        (["5 ", run("m", styled("Greek")), "g"], "5 μg"),
        (["5 ", run("m", styled("Greek") + '<w:rFonts w:ascii="Arial"/>'), "g"], "5 mg"),
        (["5 ", field(r'SYMBOL 109 \f "Symbol" \s 12'), "g"], "5 μg"),
    ],
)
def test_hyphens_and_symbols_are_read_as_they_are_drawn(read, runs, text):
    assert read(paragraph(*runs), styles=style("Greek", SYMBOL)) == (text, "")


@pytest.mark.parametrize(
    "symbol",
    [
        run('<w:sym w:font="Tidal" w:char="F041"/>'),
        run("\uf041", '<w:rFonts w:ascii="Tidal" w:hAnsi="Tidal"/>'),
    ],
)
def test_a_symbol_of_an_unknown_font_is_kept_and_told_of(read, symbol):
    text, notices = read(paragraph("5 ", symbol, "g"))
    assert text == "5 \uf041g" and "symbol" in notices


@pytest.mark.parametrize(
    "hidden",
    [
        paragraph(run("Severn", HIDDEN)),
        paragraph(run("Severn", styled("Answer"))),
        paragraph("Severn", look='<w:pStyle w:val="Answers"/>'),
        paragraph(run("<w:noBreakHyphen/>", HIDDEN)),
        paragraph(run(drawing(office.CHART_LINK), HIDDEN)),
        paragraph(f'<w:hyperlink r:id="rId1">{run("Severn", HIDDEN)}</w:hyperlink>'),
        paragraph(text_box("Severn", hidden=1)),
        paragraph(text_box(run("Severn", HIDDEN))),
        paragraph(f"<m:oMath><m:r><w:rPr>{HIDDEN}</w:rPr><m:t>x</m:t></m:r></m:oMath>"),
        f'<w:tbl><w:tblPr><w:tblStyle w:val="Key"/></w:tblPr>{row(paragraph("Severn"))}</w:tbl>',
    ],
)
def test_hidden_text_is_left_out(read, hidden):
    styles = style("Secret", HIDDEN) + style("Answer", based_on="Secret")
    styles += style("Answers", HIDDEN, kind="paragraph") + style("Key", HIDDEN, kind="table")
    assert read(paragraph("Which river?"), hidden, styles=styles) == ("Which river?", "")


def test_text_in_a_hidden_style_can_be_shown_again(read):
    styles = style("Answers", HIDDEN, kind="paragraph") + style("Secret", HIDDEN)
    runs = "No ", run("Yes ", '<w:vanish w:val="0"/>'), run("twice", styled("Secret"))
    text, _ = read(paragraph(*runs, look='<w:pStyle w:val="Answers"/>'), styles=styles)
    assert text == "Yes twice"


def test_a_note_is_read_as_the_body_is_unless_its_mark_is_hidden(read):
    notes = (
        f'<w:footnotes {XMLNS}><w:footnote w:id="1">{paragraph("Severn")}</w:footnote>'
        f'<w:footnote w:id="2">{paragraph("In m", run("3", RAISED))}</w:footnote></w:footnotes>'
    )
    hidden = run('<w:footnoteReference w:id="1"/>', HIDDEN)
    shown = run('<w:footnoteReference w:id="2"/>', RAISED)
    assert read(paragraph("25", hidden, shown), footnotes=notes) == ("25[^1]\n\n[^1]: In m³", "")


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (field("FORMCHECKBOX", "<w:checkBox><w:checked/></w:checkBox>"), "☒"),
        (field("FORMCHECKBOX", '<w:checkBox><w:default w:val="0"/></w:checkBox>', ""), "☐"),
        (field("FORMTEXT", "<w:textInput/>", run("Holm")), "Holm"),
        (
            field(
                "FORMDROPDOWN",
                '<w:ddList><w:result w:val="1"/><w:listEntry w:val="Holm"/>'
                '<w:listEntry w:val="Skerry"/></w:ddList>',
            ),
            "Skerry",
        ),
        (control(run("☐"), '<w14:checkbox><w14:checked w14:val="1"/></w14:checkbox>'), "☒"),
        (control(run("Holm"), '<w:comboBox><w:listItem w:value="Skerry"/></w:comboBox>'), "Holm"),
        (field("MACROBUTTON Fill Your port"), "Your port"),
        (field(r"EQ 2\f(3,4)"), "2(3/4)"),
        (field(r"EQ 10\s\up6(3)"), "10³"),
        (office.THREE_QUARTERS, r"$\frac{3}{4}$"),
        (alternatives("future", run("new"), run("old")), "old"),
        (f"<w:smartTag>{run('Holm')}</w:smartTag>", "Holm"),
        (f'<w:dir w:val="ltr">{run("Holm")}</w:dir><w:bdo>{run("s")}</w:bdo>', "Holms"),
        (
            run(
                f"<w:ruby><w:rt>{run('みなと')}</w:rt><w:rubyBase>{run('港')}</w:rubyBase></w:ruby>"
            ),
            "港(みなと)",
        ),
    ],
)
def test_fields_controls_and_equations_give_what_they_show(read, content, text):
    assert read(paragraph("It is ", content, " now")) == (f"It is {text} now", "")


@pytest.mark.parametrize(
    ("after", "latex"),
    [
        ('<m:r><w:sym w:font="Symbol" w:char="F06D"/></m:r>', r"2\mu"),
        ("<m:r><w:noBreakHyphen/><m:t>6</m:t></m:r>", "2-6"),
        ("<m:r><w:ins><m:t>x</m:t></w:ins></m:r><m:r><w:del><m:t>y</m:t></w:del></m:r>", "2x"),
        (run("x") + run("6", RAISED), "2x{}^{6}"),
        (f"<m:r><w:rPr>{LOWERED}</w:rPr><m:t>x</m:t></m:r>", "2x"),
    ],
)
def test_an_equation_keeps_its_symbols_text_and_insertions(read, after, latex):
    equation = f"<m:oMath><m:r><m:t>2</m:t></m:r>{after}</m:oMath>"
    assert read(paragraph("It is ", equation)) == (f"It is ${latex}$", "")


def test_rows_and_cells_in_content_controls_are_read(read):
    header = row(paragraph("Port"), paragraph("Fee"))
    cells = f"<w:tc>{paragraph('Holm')}</w:tc>" + control(f"<w:tc>{paragraph('4')}</w:tc>")
    text, _ = read(f"<w:tbl>{header}{control(f'<w:tr>{cells}</w:tr>')}</w:tbl>")
    assert text == "| Port | Fee |\n| --- | --- |\n| Holm | 4 |"


def test_a_floating_text_box_is_read_once_and_splits_no_number(read):
    box = text_box("Up to 10", run("6", RAISED), placed="anchor")
    assert read(paragraph("It costs 1", box, "50.")) == ("It costs 150.\n\nUp to 10⁶", "")


def test_word_art_is_read(read):
    art = run('<w:pict><v:shape><v:textpath string="Regatta"/></v:shape></w:pict>')
    assert read(paragraph(art)) == ("Regatta", "")


def test_a_chart_gives_its_title_and_figures(read):
    series = words("tx", "Tonnes") + words("cat", "Cod", "Ling") + numbers("val", "#N/A", 17)
    chart = office.chart(series, title="Catch")
    assert read(paragraph(run(drawing(office.CHART_LINK))), chart=chart) == (
        "**Catch**\n\n|  | Tonnes |\n| --- | --- |\n| Cod | #N/A |\n| Ling | 17 |",
        "",
    )


def test_smartart_is_read_in_the_order_that_it_shows(read):
    diagram = paragraph(run(drawing(office.SMARTART_LINK)))
    assert read(diagram, diagramData=office.smartart()) == ("- Fish\n- Cod\n- Ling", "")


@pytest.mark.parametrize(
    ("content", "notice"),
    [
        (run('<w:object><o:OLEObject ProgID="Equation.3"/></w:object>'), "(Equation.3) is left"),
        (run(drawing(office.CHART_LINK)), "a chart's figures are left out"),
        (run(drawing(office.SMARTART_LINK)), "SmartArt diagram is left out"),
        (field(r"EQ \i(0,1,x)"), "EQ field"),
        (field("AUTONUM"), "AUTONUM"),
        ('<w:subDoc r:id="other"/>', "inserted in it is left out"),
        (run("Fish & chips"), "its XML is damaged"),
    ],
)
def test_what_cannot_be_read_is_told_of_and_costs_nothing_else(read, content, notice):
    text, notices = read(paragraph("Before"), paragraph(content), paragraph("After"))
    assert text.startswith("Before") and text.endswith("After") and notice in notices


def test_a_file_with_nothing_that_can_be_read_says_why(read):
    with pytest.raises(JobError, match="inserted in it is left out"):
        read('<w:altChunk r:id="page"/>')
