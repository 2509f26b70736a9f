import pytest

from pipeline.feedback.errors import JobError
from tests.inputs.helpers import read

pytestmark = pytest.mark.usefixtures("extracted")


@pytest.fixture
def text_of(tmp_path):
    def text_of(page, **spec):
        (row,) = read(tmp_path, "a.html", page, **spec)
        return row["text"]

    return text_of


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("Shift_JIS", "cp932", "①港へ行く。"),
        ("x-sjis", "cp932", "髙橋の船"),
        ("gb2312", "gb18030", "朱镕基的船"),
        ("euc-kr", "cp949", "똠방각하"),
        ("ks_c_5601-1987", "cp949", "항구"),
        ("big5", "big5hkscs", "嘅船"),
        ("iso-2022-jp", "iso2022_jp", "港へ行く。"),
        ("latin1", "cp1252", "“Café” €3"),
        ("ascii", "cp1252", "“Café” €3"),
        ("x-user-defined", "cp1252", "“Café” €3"),
        ("iso-8859-9", "cp1254", "“Şişli” €3"),
        ("tis-620", "cp874", "“เรือ”…"),
        ("iso-8859-8-i", "iso8859-8", "שלום"),
        ("utf-16", "utf-8", "Café"),
        ("no-such-label", "utf-8", "Café"),
    ],
)
def test_an_encoding_label_means_what_it_does_to_a_browser(text_of, label, codec, text):
    assert text_of(f'<meta charset="{label}"><p>{text}'.encode(codec)) == text


@pytest.mark.parametrize(
    ("label", "data", "text"),
    [
        ("euc-jp", b"\xad\xa1\xfc\xe2\xb9\xc1", "①髙港"),
        ("iso-2022-jp", b"\x1b$B\x2d\x21\x39\x41\x1b(B", "①港"),
        ("gbk", b"\x803 \xb4\xac", "€3 船"),
        ("windows-1252", b"Caf\xe9\x81 au lait", "Café au lait"),
    ],
)
def test_bytes_that_only_browsers_know_are_decoded(text_of, label, data, text):
    assert text_of(f"<meta charset={label}><p>".encode() + data) == text


def test_a_page_that_is_not_in_its_encoding_is_refused(text_of):
    with pytest.raises(JobError, match="not valid cp932"):
        text_of(b"<meta charset=shift_jis><p>boat \x81\x20 tide")


def test_the_jobs_encoding_corrects_a_false_label_of_utf_8(text_of):
    assert text_of(b"<meta charset=utf-8><p>Caf\xe9 au lait", encoding="cp1252") == "Café au lait"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("25<sup>1</sup> pounds", "25¹ pounds"),
        ("10<sup>&minus;6</sup> of H<sub>2</sub>O", "10⁻⁶ of H₂O"),
        ("x<sup><i>n</i>+1</sup> and V<sub>max</sub>", "x^{n+1} and V_{max}"),
        ("2<sup>2<sup>3</sup></sup>", "2^{2³}"),
        ("10<sup><sup>6</sup></sup>", "10⁶"),
        ("1<sup>1</sup>/<sub>2</sub> cups", "1¹/₂ cups"),
        ("in 1990<sup><a href=#n>4</a></sup>", "in 1990⁴"),
        ("flat 12<sup><a href=#n>b</a></sup>", "flat 12^{b}"),
        ("<code>2<sup>31</sup></code>", "`2³¹`"),
        (
            "<table><caption>In m<sup>2</sup></caption><tr><td>a<td>b</table>",
            "In m²\n\n| a | b |\n| --- | --- |",
        ),
        # These mean the same on the baseline.
        ("the 1<sup>st</sup> boat<sup>[2]</sup>", "the 1st boat[2]"),
        ("^ <a href=#r><sup><b>a</b></sup></a> Smith", "^ **a** Smith"),
    ],
)
def test_raised_and_lowered_text_keeps_its_meaning(text_of, page, text):
    assert text_of(page) == text


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<address>Pier 4</address><address>12 Quay</address>", "Pier 4\n\n12 Quay"),
        ("<details><summary>Dogs?</summary>Yes.</details>", "Dogs?\n\nYes."),
        ("<strike>20</strike>15", "~~20~~15"),
        ("<ruby>港<rt>みなと</rt></ruby>へ", "港(みなと)へ"),
        ("<ruby>港<rp>(</rp><rt>みなと</rt><rp>)</rp></ruby>", "港(みなと)"),
        ("<ol start=9><li>a<li value=20>b<li>c</ol>", "9. a\n20. b\n21. c"),
        ("<ol reversed><li>a<li>b</ol>", "2. a\n1. b"),
        ("<ol type=I start=4><li>a</ol><ol type=a start=27><li>b</ol>", "IV. a\n\naa. b"),
    ],
)
def test_blocks_and_lists_read_as_they_are_shown(text_of, page, text):
    assert text_of(page) == text


FRACTION = "<mfrac><mn>3</mn><mn>4</mn></mfrac>"
TEX = r"\frac{3}{4}"
ANNOTATED = (
    f"<math><semantics>{FRACTION}"
    f'<annotation encoding="application/x-tex">{TEX}</annotation></semantics></math>'
)


@pytest.mark.parametrize(
    "formula",
    [
        f"<math>{FRACTION}</math>",
        ANNOTATED,
        f'<math alttext="three quarters">{FRACTION}</math>',
        "<m:math><m:mfrac><m:mn>3</m:mn><m:mn>4</m:mn></m:mfrac></m:math>",
        f'<span class="katex"><span class="katex-mathml">{ANNOTATED}</span>'
        '<span class="katex-html" aria-hidden="true"><span>4</span><span>3</span></span></span>',
        f'<script type="math/tex">{TEX}</script>',
        '<span class="MathJax_Preview">3/4</span><span class="MathJax"><nobr>34</nobr></span>'
        f'<script type="math/tex">{TEX}</script>',
        "<mjx-container><mjx-math><mjx-c></mjx-c></mjx-math>"
        f"<mjx-assistive-mml><math>{FRACTION}</math></mjx-assistive-mml></mjx-container>",
        f'<span class="mwe-math-element"><span style="display: none;">{ANNOTATED}</span>'
        rf'<img src="a.svg" alt="{{\displaystyle {TEX}}}"></span>',
        f'<span style="display: none;"><math>{FRACTION}</math></span><img src=a.svg alt="{TEX}">',
        f'<img class="latex" src="a.png" alt="{TEX}">',
    ],
)
def test_a_formula_is_written_once(text_of, formula):
    assert text_of(f"<p>So {formula} is left.") == f"So ${TEX}$ is left."


@pytest.mark.parametrize(
    ("mathml", "tex"),
    [
        ("<msup><mn>10</mn><mn>6</mn></msup>", "10^{6}"),
        ("<msubsup><mi>x</mi><mi>i</mi><mn>2</mn></msubsup>", "x_{i}^{2}"),
        ("<msqrt><mn>2</mn><mi>π</mi></msqrt>", r"\sqrt{2π}"),
        ("<mroot><mn>8</mn><mn>3</mn></mroot>", r"\sqrt[3]{8}"),
        ("<mover><mi>x</mi><mo>¯</mo></mover>", r"\overline{x}"),
        ("<mfenced><mn>1</mn><mn>2</mn></mfenced>", "(1,2)"),
        ("<mn>1</mn><mphantom><mn>0</mn></mphantom><mn>2</mn>", r"1\,2"),
        ("<mn>5</mn><mo>%</mo><mtext> of it</mtext>", r"5\%\text{ of it}"),
        (
            "<mtable><mtr><mtd><mn>1</mn></mtd><mtd><mn>2</mn></mtd></mtr></mtable>",
            r"\begin{matrix} 1 & 2 \end{matrix}",
        ),
        (
            "<mmultiscripts><mi>C</mi><mprescripts/><mn>6</mn><mn>14</mn></mmultiscripts>",
            "{}_{6}^{14}C",
        ),
        (
            "<mmultiscripts><mi>C</mi><mprescripts/><none/><mn>14</mn></mmultiscripts>",
            "{}^{14}C",
        ),
        ("<apply><divide/><cn>3</cn><cn>4</cn></apply>", "3/4"),
    ],
)
def test_mathml_is_written_as_latex(text_of, mathml, tex):
    assert text_of(f"<math>{mathml}</math>") == f"${tex}$"


def test_a_displayed_formula_has_its_own_paragraph(text_of):
    assert text_of(f"So<math display=block>{FRACTION}</math>") == f"So\n\n$${TEX}$$"


def test_a_formula_that_is_only_drawn_is_marked(text_of):
    assert text_of("So <mjx-container><svg><path/></svg></mjx-container>.") == "So [formula]."
