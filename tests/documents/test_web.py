# ruff: noqa: RUF001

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
        ("1<sup>1</sup>/<sub>2</sub> cups", "1 1/2 cups"),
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


@pytest.mark.parametrize(
    "hidden",
    [
        "<p hidden>No</p>",
        "<p style='DISPLAY : None !important'>No</p>",
        "<p style='visibility:hidden'><b>No</b></p>",
        "<p style='opacity:0'>No</p>",
        "<p style='font-size:0px'>No</p>",
        "<p style='position:absolute;left:-9999px'>No</p>",
        "<div style='max-height:0;overflow:hidden'>No</div>",
        "<p class=d-none>No</p><p class=screen-reader-text>No</p><p popover>No</p>",
        "<style>/* } */ i::after {content: '}'} .a, .b {display: none}</style><p class=b>No</p>",
        "<style>#a > b {display: none} b {display: inline}</style><p id=a><b>No</b></p>",
        "<style>i ~ b {display: none}</style><p><i></i><u></u><b>No</b></p>",
        "<style>.a {display: none !important}</style><p class=a style='display: block'>No</p>",
        "<style>@media (min-width: 40em) {.a {display: none}}</style><p class=a>No</p>",
        "<style>p:odd( {} </style><style>.a {display: none}</style><p class=a>No</p>",
        "<div hidden><math><mn>3</mn></math><input value=No></div>",
        "<input type=hidden value=No><input type=password value=No><input placeholder=No>",
        "<button>Share</button><img alt='A boat at sea'><svg><title>No</title></svg>",
        "<button aria-expanded=false>Menu</button><ul class=menu hidden><li><a href=/>No</a></ul>",
        "<button aria-controls=a>Join</button><div id=a class=modal hidden>No</div>",
    ],
)
def test_what_a_reader_does_not_see_is_left_out(text_of, hidden):
    assert text_of(f"<p>Yes</p>{hidden}") == "Yes"


@pytest.mark.parametrize(
    "shown",
    [
        "<p aria-hidden=true>Yes</p>",
        "<p hidden=until-found>Yes</p>",
        "<p class='hidden md:block'>Yes</p>",
        "<p style='visibility:hidden'>No <span style='visibility:visible'>Yes</span></p>",
        "<div style='font-size:0'><p style='font: 12px serif'>Yes</p></div>",
        "<p style='opacity:0;transition:opacity 1s'>Yes</p>",
        "<style>@media print {p {display: none}}</style><p>Yes</p>",
        "<style>@media (max-width: 600px) {p {display: none}}</style><p>Yes</p>",
        "<style>p {display: none} @media (width >= 48rem) {p {display: block}}</style><p>Yes</p>",
        "<style>p::before, p:hover, div p {display: none}</style><p>Yes</p>",
        "<style>p {display: none}</style><p style='display: block'>Yes</p>",
        "<noscript><style>p {display: none}</style></noscript><p>Yes</p>",
        "<style>#app {display: none}</style><div id=app><main>Yes</main></div>",
        "<body style='display:none'>Yes</body>",
    ],
)
def test_what_only_seems_hidden_is_kept(text_of, shown):
    assert text_of(shown) == "Yes"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("10<span style='vertical-align: super'>6</span>", "10⁶"),
        ("<style>.c1 {vertical-align: sub}</style>H<span class=c1>2</span>O", "H₂O"),
        ("25<span style='position:relative;top:-4px;font-size:70%'>1</span>", "25¹"),
        ("5 <font face=Symbol>m</font>g", "5 μg"),
        ("<span style='text-decoration: line-through'>20</span> 15", "~~20~~ 15"),
        ("<div style='display:flex'><span>12</span><span>50</span></div>", "12 50"),
        ("Pier<b><span style='display:block'>Four</span></b>Quay", "Pier **Four** Quay"),
        ("<span style='float:left'>T</span>ides", "Tides"),
        (
            "<span class=frac>2<span class=sr-only>+</span><span class=num>1</span>⁄"
            "<span class=den>2</span></span> cups",
            "2 1⁄2 cups",
        ),
        ("<ol style='list-style-type: lower-alpha'><li>Tide</ol>", "a. Tide"),
        ("<svg><text>Cod</text><text>41</text><text>17</text></svg>", "Cod 41 17"),
        ("Fair winds <img alt='⛵'>", "Fair winds ⛵"),
        (
            "<table><tr><td>Dogs<td><img alt=Yes><td><i></i><b class=sr-only>No</b></table>",
            "| Dogs | Yes | **No** |\n| --- | --- | --- |",
        ),
    ],
)
def test_styles_and_icons_keep_their_meaning(text_of, page, text):
    assert text_of(page) == text


@pytest.mark.parametrize(
    "section",
    [
        "<button aria-expanded=true>Dogs?</button><div>On a lead.</div>",
        "<div><button aria-expanded=false>Dogs?</button></div><div hidden>On a lead.</div>",
        "<button aria-controls=a>Dogs?</button><p id=a class=research hidden>On a lead.</p>",
        "<a data-toggle=collapse href=#a>Dogs?</a><p id=a style='display:none'>On a lead.</p>",
        "<style>.panel {display: none}</style>"
        "<button class=accordion>Dogs?</button><div class=panel>On a lead.</div>",
        "<button onclick=\"toggle('a')\">Dogs?</button><p id=a hidden>On a lead.</p>",
        "<style>input, .a {display: none} input:checked ~ .a {display: block}</style>"
        "<input type=checkbox id=b><label for=b>Dogs?</label><p class=a>On a lead.</p>",
        "<style>.a {display: none} .q.open .a {display: block}</style>"
        "<div class=q><p>Dogs?</p><p class=a>On a lead.</p></div>",
    ],
)
def test_a_fold_out_section_is_read_with_its_button(text_of, section):
    assert text_of(section) == "Dogs?\n\nOn a lead."


def test_a_tab_is_read_above_its_panel(text_of):
    page = """<div role=tablist><button role=tab aria-controls=a>May</button>
        <button role=tab aria-controls=b>June</button></div>
        <div role=tabpanel id=a>7 boats</div><div role=tabpanel id=b hidden>9 boats</div>"""
    assert text_of(page) == "May\n\n7 boats\n\nJune\n\n9 boats"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<input type=checkbox checked>Insured <input type=radio>Paid", "[x] Insured [ ] Paid"),
        (
            "<style>input {display: none}</style><label><input type=checkbox checked>Paid</label>",
            "[x] Paid",
        ),
        ("Berth<input value=12><input value=4>", "Berth 12 4"),
        ("Port: <select><option>Aster<option selected>Brine</select>", "Port: Brine"),
        ("Port: <select><option value=''>Choose<option>Brine</select>", "Port:"),
        ("<select multiple><option selected>A<option>B<option selected>C</select>", "A, C"),
        ("Note:<textarea>Late\nagain</textarea>", "Note: Late\nagain"),
        ("Press <button>Save</button> now.", "Press Save now."),
        ("<h3><button>Dogs?</button></h3>", "### Dogs?"),
    ],
)
def test_a_form_is_read_as_it_is_filled_in(text_of, page, text):
    assert text_of(page) == text


@pytest.mark.parametrize(
    "content",
    [
        "<header><h2>Kept</h2></header>",
        "<aside class=footnote>Kept</aside>",
        "<figure><footer>Kept</footer></figure>",
        "<div class=table-footer>Kept</div>",
        "<div class=menu>Kept warm all day, with <a href=/>bread</a> and butter</div>",
        "<div class=has-sidebar><a href=/>Kept</a></div>",
        "<p><a href=a>Kept</a>, <a href=b>Brineport</a> or <a href=c>Asterhaven</a>.</p>",
    ],
)
def test_content_is_not_taken_for_the_site(text_of, content):
    assert "Kept" in text_of(f"<p>{'High water is at noon. ' * 9}</p>{content}")
