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
