import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer

from pipeline.feedback.errors import JobError
from pipeline.records import Model
from pipeline.steps.chunking import Characters, Tokens, chunks
from pipeline.steps.sentences import ends_a_sentence
from tests import fakes

WORDS = ["tide ", "boat. ", "\n\n", "\n# Fees\n", "é", "漢字", "x" * 30, "  ", "\n```\n"]
SECTIONS = "# A\n\nAlpha is first.\n\n# B\n\n## C\n\nGamma is one.\n\nDelta is another."


def add_tokenizer(folder):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        ["tide boat. Fees xxxx " * 9, "boat", "boat", "tide"], show_progress=False
    )
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    return tokenizer


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = fakes.fake_model(tmp_path_factory.mktemp("model"))
    return add_tokenizer(folder), Tokens(Model(folder))


def test_a_section_that_fits_stays_whole_with_its_headings():
    first, second = SECTIONS.split("\n\n# B")
    assert list(chunks(SECTIONS, 50, 10)) == [first, f"# B{second}"]


def test_a_heading_is_not_left_without_its_text():
    pieces = chunks("# A rather long heading\n\n" + "word " * 20, 60, 0)
    assert next(pieces).endswith("word")


def test_a_comment_in_code_starts_no_section():
    text = "Run it like this.\n\n```\ncd\n# then\nls\n```\n\nThat is all that there is to it."
    assert next(chunks(text, 50, 0)).endswith("ls\n```")


@pytest.mark.parametrize(
    "sentence",
    [
        "नदी पहाड़ से आती है। ",
        "नदी पहाड़ से आती है॥",
        "کشتی گھاٹ پر ہے\u06d4 ",
        "أين القارب الآن؟ ",
        "ጀልባው ወደብ ላይ ነው። ",
        "Նավը եկավ տուն\u0589 ",
        "လှေ ဆိပ်ကမ်း မှာ ရှိသည်။",
        "ទូក នៅ កំពង់ផែ។ ",
        "གྲུ་འདིར་ཡོད་རེད། ",
        "「船は港にある。」",
        "「船はどこ\uff1f\uff01」",
        "གྲུ་འདིར་ཡོད་དོ། །",
        "Πού είναι το πλοίο; ",
        "Նավը եկավ տուն: ",
        "ጀልባው ወደብ ላይ ነው\u1361\u1361 ",
        "လှေ၊ ဆိပ်ကမ်း မှာ ရှိသည်။ ",
        "आज डॉ. राम नाव से आए। ",
        "วันนี้มีเรือ 12 ลำที่ท่าเรือ ",
        "เรือมาถึงเมื่อพ.ศ. 2567 ตอนเช้า ",
        "เรือ\u200bอยู่\u200bที่\u200bท่า ",
        "**The boat is in.** ",
        "“It cost 3.50 here.” ",
        "« Il est là ? » ",
    ],
)
def test_a_piece_ends_with_a_sentence_in_any_script(sentence):
    assert list(chunks(sentence * 3, 2 * len(sentence) - 3, 0)) == [sentence.strip()] * 3


def test_a_plain_end_is_preferred_so_that_cuts_stay_where_they_were():
    text = "The boat is in the port. “It is late.” Nobody minds that."
    assert next(chunks(text, 45, 0)) == "The boat is in the port."
    assert list(chunks("船は港だ。 船だ。海だ。次", 6, 0)) == ["船は港だ。", "船だ。", "海だ。次"]


@pytest.mark.parametrize(
    "text", ["It is in.", "« Là ? »", "ہے\u06d4", "ነው።", "「港だ。」", "πλοίο;"]
)
def test_the_end_of_a_sentence_is_known_at_the_end_of_a_text(text):
    assert ends_a_sentence(text)
    assert not ends_a_sentence(f"{text} And")


def test_a_cut_inside_a_word_leaves_a_letter_its_marks():
    assert list(chunks("ที่" * 4, 7, 0)) == ["ที่ที่"] * 2


HEADER = "| Port | Fee |\n| --- | --- |\n"
ROWS = [f"| Isle {n} | {n} |" for n in range(6)]
TABLE = HEADER + "\n".join(ROWS)


def table_of(*rows):
    return HEADER + "\n".join(ROWS[row] for row in rows)


@pytest.mark.parametrize("by_sections", [True, False])
def test_every_piece_of_a_table_has_its_header(by_sections):
    pieces = chunks(f"# Fees\n\n{TABLE}\n\nPay on board.", 75, 0, None, by_sections)
    expected = ["# Fees\n\n" + table_of(0, 1), table_of(2, 3, 4), table_of(5) + "\n\nPay on board."]
    assert list(pieces) == expected


def test_pieces_of_a_table_overlap_by_whole_rows():
    assert list(chunks(TABLE, 75, 20)) == [table_of(0, 1, 2), table_of(2, 3, 4), table_of(4, 5)]


def test_a_header_near_the_size_takes_one_row_at_a_time():
    assert list(chunks(TABLE, 45, 20)) == [table_of(row) for row in range(6)]


def test_a_padded_header_is_repeated_without_its_padding_if_it_must_be():
    padded = f"| {'Port':30} | Fee |\n| {'-' * 30} | --- |\n"
    assert list(chunks(padded + "\n".join(ROWS), 45, 0))[-1] == table_of(5)


def test_a_header_that_leaves_no_room_is_not_repeated():
    assert "\n".join(chunks(TABLE, 30, 0)) == TABLE


def test_the_rest_of_a_long_row_stays_under_its_column():
    pieces = chunks(f"{HEADER}| Aster | Pay on board. Dogs go free of charge. |", 62, 0)
    assert list(pieces) == [
        f"{HEADER}| Aster | Pay on board.",
        f"{HEADER}| | Dogs go free of charge. |",
    ]


def test_a_table_in_a_code_block_is_only_text():
    text = f"```\n{TABLE}\n```"
    assert "\n".join(chunks(text, 75, 0)) == text


def random_document(rng):
    """Its text, and each row's header. Every word is a different one."""
    words = (f"w{n}x" for n in range(10**6))
    blocks, headers = [], {}
    for _ in range(rng.randint(1, 4)):
        if rng.random() < 0.4:
            blocks.append(f"# {next(words)}")
        if rng.random() < 0.5:
            ends = rng.choices([" ", " ", ". ", "。", "। "], k=rng.randint(1, 40))
            blocks.append("".join(next(words) + end for end in ends).strip())
        form = rng.choice(["| {} |", "{}", "  | {} |"])
        columns = range(rng.randint(2, 4))
        lines = [
            form.format(" | ".join(" ".join(next(words) for _ in range(length)) for _ in columns))
            for length in [1, *rng.choices([1, 1, 1, 2, 9], k=rng.randint(1, 12))]
        ]
        lines.insert(1, form.format(" | ".join("---" for _ in columns)))
        newline = rng.choice(["\n", "\r\n"])
        headers |= {row.strip(): newline.join(lines[:2]).strip() for row in lines[2:]}
        blocks.append(newline.join(lines))
    return "\n\n".join(blocks), headers


@pytest.mark.parametrize("in_tokens", [False, True])
def test_pieces_of_tables_fit_and_lose_nothing_and_have_their_headers(tokenizers, in_tokens):
    rng = random.Random(0)
    unit = tokenizers[1] if in_tokens else Characters()
    for _ in range(60 if in_tokens else 400):
        text, headers = random_document(rng)
        size = rng.randint(60, 300)
        overlap = rng.choice([0, rng.randrange(size)])
        pieces = list(chunks(text, size, overlap, unit, rng.random() < 0.5))
        assert all(unit.count(piece) <= size for piece in pieces)
        words = re.findall(r"w\d+x", " ".join(pieces))
        assert list(dict.fromkeys(words)) == re.findall(r"w\d+x", text)
        for row, header in headers.items():
            cells = re.findall(r"w\d+x", row)
            holders = [piece for piece in pieces if any(cell in piece for cell in cells)]
            if unit.count(f"{header}\r\n  {row}") <= size:
                assert all(row in piece and header in piece for piece in holders)
            elif unit.count(header) < size / 2:
                assert all(header.split("\n")[0].strip() in piece for piece in holders)
            assert overlap or words.count(cells[0]) == 1


@given(st.lists(st.sampled_from(WORDS), max_size=60), st.integers(4, 40), st.data())
def test_pieces_fit_in_their_tokens_and_lose_nothing(tokenizers, words, size, data):
    (reference, tokens), text = tokenizers, "".join(words)
    whole = list(chunks(text, size, 0, tokens))
    assert "".join("".join(whole).split()) == "".join(text.split())
    overlapping = chunks(text, size, data.draw(st.integers(0, size - 1)), tokens)
    assert all(len(reference.encode(piece).ids) <= size for piece in (*whole, *overlapping))


def test_size_and_overlap_count_the_tokens_of_the_jobs_model(project):
    add_tokenizer(project.folder / "model")
    project.input([{"text": "tide boat Fees " * 3}])
    project.run(
        steps=[{"name": "text", "chunk": "text", "unit": "tokens", "size": 5, "overlap": 1}]
    )
    assert project.column("text") == ["tide boat Fees tide boat", "boat Fees tide boat Fees"]
    with pytest.raises(JobError, match="no local model"):
        project.run(model={"name": "served", "url": "http://localhost:1/v1"})
