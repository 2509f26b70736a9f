"""Numbers, symbols and words come out as they are seen."""

# ruff: noqa: RUF001 (minus signs and Greek letters are the subject)

import pytest
from reportlab.pdfbase.pdfdoc import PDFDictionary, PDFName, PDFStream

from pipeline.documents.parts import Omission, Page, Rejected
from tests.documents.pdfs import Drawn, flowed, parts_of


@pytest.mark.parametrize(
    ("markup", "wanted"),
    [
        ("10<super>6</super> cells", "10⁶ cells"),
        ("10<super>-3</super> m", "10⁻³ m"),
        ("10<super size=10>6</super> cells", "10⁶ cells"),
        ("10<super size=6 rise=2>6</super> cells", "10⁶ cells"),
        ("10<super size=5 rise=7>6</super> cells", "10⁶ cells"),
        ("H<sub>2</sub>SO<sub>4</sub> burns", "H₂SO₄ burns"),
        ("<super>14</super>C decays", "¹⁴C decays"),
        ("the 2<super>nd</super> boat", "the 2nd boat"),
        ("x<super>n+1</super> and V<sub>max</sub>", "x^{n+1} and V_{max}"),
        ("1<super size=6>3</super>/<sub size=6>8</sub> inch", "1 3/8 inch"),
        ("1<b>2</b>3 and <u>45</u>6", "123 and 456"),
        ("5 µg at −4 °C, ±0.5 and ≤ 7", "5 µg at −4 °C, ±0.5 and ≤ 7"),
        ("1 000 000 or 1½", "1 000 000 or 1½"),
        ("<font name=ZapfDingbats>✓</font> paid", "✓ paid"),
    ],
)
def test_a_number_keeps_its_meaning(markup, wanted):
    assert flowed(markup) == wanted
    long = "The count was taken again at noon, and it came to the same. " * 3
    assert flowed(f"{long} {markup} {long}") == f"{long}{wanted} {long}".strip()


def test_a_power_of_a_power():
    page = Drawn()
    x = page.put(72, 700, "It is 2")
    x = page.put(x, 704.5, "3", 7)
    x = page.put(x, 708, "2", 5)
    page.put(x, 700, " in all.")
    assert page.read() == "It is 2^{3²} in all."


def stack(page, x, y, over, under, size=7):
    """A fraction on the line at `y`. Returns where it ends."""
    width = max(page.stringWidth(term, "Helvetica", size) for term in (over, under)) + 2
    page.setFont("Helvetica", size)
    page.drawCentredString(x + width / 2, y + 4.5, over)
    page.line(x, y + 2.7, x + width, y + 2.7)
    page.drawCentredString(x + width / 2, y + 1.5 - 0.8 * size, under)
    return x + width


@pytest.mark.parametrize("size", [7, 10])
@pytest.mark.parametrize(
    ("before", "over", "under", "wanted"),
    [
        ("Add ", "3", "4", "Add 3/4 cups."),
        ("Add 1", "5", "16", "Add 1 5/16 cups."),
        ("Add ", "a + b", "2", "Add (a + b)/2 cups."),
    ],
)
def test_a_stacked_fraction(before, over, under, wanted, size):
    page = Drawn()
    x = stack(page, page.put(72, 700, before), 700, over, under, size)
    page.put(x, 700, " cups.")
    assert page.read() == wanted


def test_a_fraction_on_a_line_of_its_own():
    page = Drawn()
    page.put(72, 730, "A fair guess is")
    stack(page, 200, 700, "22", "7", 10)
    assert page.read() == "A fair guess is\n\n22/7"


@pytest.mark.parametrize("labels", [["Fares", "Fees", "Total"], []])
def test_a_figure_over_its_total_is_no_fraction(labels):
    page = Drawn()
    page.column(72, 700, labels)
    page.column(200, 700, ["12", "34", "46"])
    page.line(200, 685.5, 211, 685.5)
    assert "/" not in page.read()


@pytest.mark.parametrize("rise", [0, 8])
def test_a_root_reaches_as_far_as_its_bar(rise):
    page = Drawn()
    x = page.put(page.put(72, 700, "So "), 700 + rise, "√", font="Symbol")
    end = page.put(x, 700, "9 + 7")
    page.line(x, 709, end, 709)
    page.put(end, 700, " is 4.")
    assert page.read() == "So √(9 + 7) is 4."


def own_font(page, shapes, names=None):
    """A font that draws each code as a block, from so high to so high, in thousandths of an em."""
    drawings = {
        f"g{code}": PDFStream(
            content=f"500 0 20 {low} 480 {high} d1 20 {low} 460 {high - low} re f"
        )
        for code, (low, high) in shapes.items()
    }
    entries = {}
    if names:
        pairs = " ".join(f"<{code:02x}> <{ord(name):04x}>" for code, name in names.items())
        content = f"begincmap {len(names)} beginbfchar {pairs} endbfchar endcmap"
        entries["ToUnicode"] = page._doc.Reference(PDFStream(content=content))
    differences = " ".join(f"{code} /g{code}" for code in shapes)
    return page.add_font(
        Subtype=PDFName("Type3"),
        FontBBox="[0 -200 500 800]",
        FontMatrix="[0.001 0 0 0.001 0 0]",
        FirstChar=0,
        Widths=f"[{'500 ' * 256}]",
        Encoding=f"<</Differences [{differences}]>>",
        CharProcs=PDFDictionary({name: page._doc.Reference(d) for name, d in drawings.items()}),
        **entries,
    )


def show(page, x, font, codes):
    page.addLiteral(f"BT /{font} 10 Tf {x} 700 Td <{bytes(codes).hex()}> Tj ET")
    return x + 5 * len(codes)


@pytest.mark.parametrize(
    ("ink", "wanted"),
    [((350, 750), "10⁶"), ((-150, 250), "10₆"), ((0, 450), "106"), ((-200, 450), "106")],
)
def test_a_font_s_own_raised_and_lowered_digits(ink, wanted):
    """Such a digit has the baseline and the size of the others. So has an old-style one."""
    page = Drawn()
    font = own_font(page, {1: ink}, {1: "6"})
    show(page, page.put(72, 700, "About 10"), font, [1])
    assert page.read() == f"About {wanted}"


def test_an_unnamed_glyph_is_marked_and_warned_of():
    page = Drawn()
    x = show(page, page.put(72, 700, "Add 5 "), own_font(page, {1: (0, 500)}), [1])
    page.put(x, 700, "g of dye.")
    text, warning = parts_of(page.getpdfdata())
    assert text == Page(1, "Add 5 \ufffdg of dye.")
    assert warning.number is None and "which letters" in warning.text


def test_an_unnamed_bar_is_a_minus_sign():
    page = Drawn()
    x = show(page, page.put(72, 700, "It is "), own_font(page, {1: (230, 280)}), [1])
    page.put(x, 700, "4 outside.")
    assert page.read() == "It is −4 outside."


def test_unnamed_glyphs_whose_numbers_spell_words_are_read():
    page = Drawn()
    codes = b"Harbour.o\x0eces.are.open"
    show(page, 72, own_font(page, dict.fromkeys(codes, (0, 600))), codes)
    assert page.read() == "Harbour.offices.are.open"


def test_a_page_of_unnamed_glyphs_fails_with_its_cause():
    def garbled():
        page = Drawn()
        codes = range(128, 160)
        show(page, 72, own_font(page, dict.fromkeys(codes, (0, 600))), codes)
        page.showPage()
        return page

    with pytest.raises(Rejected, match="does not say which letters"):
        garbled().read()
    document = garbled()
    document.put(72, 700, "Sound.")
    failed, sound = parts_of(document.getpdfdata())
    assert isinstance(failed, Omission) and failed.number == 1 and sound == Page(2, "Sound.")


def test_ligatures_and_letters_beyond_the_first_plane():
    page = Drawn()
    page.glyphs(72, 700, ["o", "ﬃ", *"ce o", "ff", " ", "𝑥", "𝑥"])
    assert page.read() == "office off 𝑥𝑥"


def test_an_accent_that_is_drawn_apart_joins_its_letter():
    page = Drawn()
    x = page.put(72, 700, "caf")
    page.put(x + 1, 700, "´")
    page.put(x, 700, "e noir")
    assert page.read() == "café noir"


@pytest.mark.parametrize(
    "shifts", [[(0, 0)], [(0.3, 0)], [(0.3, 0), (0, 0.3), (0.3, 0.3)], [(1, -1)]]
)
@pytest.mark.parametrize("unit", ["letter", "line", "page"])
def test_text_that_is_printed_over_itself_comes_once(shifts, unit):
    page = Drawn()
    lines = [f"Hall {n} will fill 1100 seats." for n in range(8)]
    pieces = [(72, 700 - 12 * at, line) for at, line in enumerate(lines)]
    if unit == "letter":
        pieces = [
            (x + page.stringWidth(line[:at]), y, letter)
            for x, y, line in pieces
            for at, letter in enumerate(line)
        ]
    for group in [pieces] if unit == "page" else [[piece] for piece in pieces]:
        for across, up in (0, 0), *shifts:
            for x, y, text in group:
                page.put(x + across, y + up, text)
    assert page.read().split() == " ".join(lines).split()


def test_a_whole_copy_is_kept_over_a_part():
    page = Drawn()
    page.put(72 + page.stringWidth("Hall "), 700, "1")
    page.column(72, 600, "abcdef")  # so many objects that PDFium does not compare the two
    page.put(72, 700, "Hall 12 is full.")
    assert page.read().startswith("Hall 12 is full.\n")


@pytest.mark.parametrize("spacing", [-0.5, 1, 2.5, 3.5])
def test_letters_that_are_spaced_out_stay_words(spacing):
    page = Drawn()
    x = 72
    for letter in "ANNUAL REPORT 2024":
        x = page.put(x, 700, letter.strip()) + spacing + 3 * letter.isspace()
    page.put(72, 600, "ANNUAL REPORT 2025", charSpace=spacing)
    assert page.read() == "ANNUAL REPORT 2024\n\nANNUAL REPORT 2025"


def test_digits_that_only_gaps_part_stay_apart():
    page = Drawn()
    x = 72
    for word in ["Count", *"12345"]:
        x = page.put(x, 700, word) + 3.3
    assert page.read() == "Count 1 2 3 4 5"


@pytest.mark.parametrize(
    ("end", "start", "wanted"),
    [
        ("2-", "6 weeks", "2-6 weeks"),
        ("10–", "20 days", "10–20 days"),
        ("COVID-", "19 tests", "COVID-19 tests"),
        ("a 12-", "hour wait", "a 12-hour wait"),
        ("an x-", "ray", "an x-ray"),
        ("the naviga-", "tion", "the navigation"),
        ("the Anglo-", "Saxon", "the Anglo-Saxon"),
        ("pre-", "and post-war", "pre- and post-war"),
        ("non-", "stop", "non-stop"),
        ("a deep-sea or deep-", "sea", "a deep-sea or deep-sea"),
        ("5 -", "3 boats", "5 - 3 boats"),
        ("km/", "h", "km/h"),
    ],
)
@pytest.mark.parametrize("lead", ["The harbour office says that you should allow", "Allow"])
def test_a_hyphen_at_a_line_s_end(lead, end, start, wanted):
    page = Drawn()
    rest = "for it." if lead == "Allow" else "for it, or longer in a hard winter."
    page.column(72, 700, [f"{lead} {end}", f"{start} {rest}"])
    assert page.read() == f"{lead} {wanted} {rest}"


def test_a_hyphen_that_a_browser_adds_is_dropped():
    page = Drawn()
    for at, line in enumerate(["It needs an x-", "ray and naviga\u2010", "tion lights."]):
        page.glyphs(72, 700 - 12 * at, line)
    assert page.read() == "It needs an x-ray and navigation lights."


@pytest.mark.parametrize(
    "hidden", ["/F1 0 Tf", "/F1 10 Tf 0 0 0 0 72 600 Tm", "/F1 10 Tf 1 0 0 0 72 600 Tm"]
)
def test_text_of_no_size_harms_nothing(hidden):
    page = Drawn()
    page.put(72, 700, "Seen.")
    page.addLiteral(f"BT 72 600 Td {hidden} (unseen) Tj ET")
    assert page.read() == "Seen."


@pytest.mark.parametrize(
    "setting", ["1 Tf 10 0 0 10", "-10 Tf -1 0 0 -1", "10 Tf 1 0 0.3 1", "10 Tf 50 Tz 1 0 0 1"]
)
def test_type_may_be_sized_by_its_matrix(setting):
    page = Drawn()
    page.put(72, 712, "The boat is late")
    page.addLiteral(f"BT /F1 {setting} 72 700 Tm (by 12 hours.) Tj ET")
    assert page.read() == "The boat is late by 12 hours."
