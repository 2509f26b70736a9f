"""Texts that Unicode holds to be the same are one text, wherever rows are compared."""

from unicodedata import normalize

import pytest

from pipeline.metrics.matching import matches
from pipeline.records.values import find_column
from pipeline.steps.dedup import embedding
from pipeline.steps.dedup.shingles import normal

TEXTS = [
    "Chuyến phà đầu tiên rời bến lúc sáu giờ sáng mỗi ngày",
    "첫 배는 매일 아침 여섯 시에 항구를 떠납니다",
    "ガイドブックがございます。どうぞご覧ください。",
    "ज़रूरी फ़ाइल आज दफ़्तर में जमा करें",
    "Ταΐζω τη γάτα, αφού 1 ≠ 2",
]
TEXT = {"dedup": "{{ text }}"}
COMPARISONS = [{}, {"similarity": 1}, {"ngram": 13}, {"embedding": "./model", "similarity": 0.99}]


def rows(*forms):
    return [{"text": normalize(form, text)} for form in forms for text in TEXTS]


@pytest.mark.parametrize("keys", COMPARISONS)
@pytest.mark.parametrize(("first", "second"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_every_comparison_finds_the_other_form(project, monkeypatch, keys, first, second):
    monkeypatch.setattr(embedding, "EMBEDDER", "tests.fakes:embed")
    texts = [*rows(first, second), {"text": "Another"}]
    project.input(texts)
    project.run(steps=[TEXT | keys])
    assert project.column("text") == [row["text"] for row in rows(first)] + ["Another"]
    project.input(rows(first), "test.jsonl")
    project.run(steps=[TEXT | keys | {"against": {"path": "test.jsonl", "text": "{{ text }}"}}])
    assert project.column("text") == ["Another"]


@pytest.mark.parametrize("keys", COMPARISONS[:3])
def test_outer_spaces_hide_no_duplicate(project, keys):
    project.input([{"text": text} for text in (" Why is it?", "Why is it?\n", "Why not?")])
    project.run(steps=[TEXT | keys])
    assert project.column("text") == [" Why is it?", "Why not?"]
    project.input([{"text": "Why is it? "}], "test.jsonl")
    project.run(steps=[TEXT | keys | {"against": {"path": "test.jsonl", "text": "{{ text }}"}}])
    assert project.column("text") == ["Why not?"]


@pytest.mark.parametrize(
    ("step", "kept"),
    [({"cap": 1, "by": "text"}, len(TEXTS)), ({"best": "1", "by": "[{text: text}]"}, len(TEXTS))],
)
def test_the_forms_are_one_group(project, step, kept):
    project.input(rows("NFC", "NFD"))
    assert project.run(steps=[step])["rows"]["kept"] == kept


def test_the_forms_are_one_vote(project):
    project.input({"text": text} for text in ("tea", "caf\u00e9", "cafe\u0301"))
    project.run(steps=[{"name": "share", "vote": "text", "by": "1"}])
    assert (project.column("text"), project.column("share")) == (["caf\u00e9"], [2 / 3])


@pytest.mark.parametrize("by", [{}, {"by": "text"}])
def test_the_forms_are_never_in_two_splits(project, by):
    project.input(rows("NFC", "NFD"))
    output = {"path": "out/rows", "columns": ["text"], "split": {"valid": 0.5} | by}
    project.run(steps=[{"keep": "true"}], output=output)
    train, valid = (
        {normalize("NFC", row["text"]) for row in project.rows(f"out/rows/{name}.jsonl")}
        for name in ("train", "valid")
    )
    assert train.isdisjoint(valid) and len(train | valid) == len(TEXTS)


def test_the_forms_are_no_preference_pair(project):
    project.input([{"a": "caf\u00e9", "b": "cafe\u0301"}, {"a": "tea", "b": "coffee"}])
    pair = {"format": "preference", "prompt": "Well?", "chosen": "{{ a }}", "rejected": "{{ b }}"}
    summary = project.run(steps=[{"keep": "true"}], output={"path": "out/rows"} | pair)
    assert (summary["rows"]["kept"], summary["rows"]["filtered"]) == (1, 1)


@pytest.mark.parametrize("text", TEXTS)
def test_a_gold_and_a_columns_name_match_in_either_form_and_case(text):
    one, other = normalize("NFC", text), normalize("NFD", text).upper()
    assert matches(one, other) and find_column([other], one) == other


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("我用Python编程，很好。", "我 用 Python 编程 很好"),  # noqa: RUF001
        ("今日は晴れです。散歩に行きます。", "今日は晴れです\n散歩に行きます"),
        ("วันนี้อากาศดี มาก", "วันนี้\u200bอากาศ\u200bดีมาก"),
        ("नाव चली। हम बैठे।", "नाव चली हम बैठे"),
        ("هل وصلت؟ نعم، وصلت", "هل وصلت نعم وصلت"),
        ("Ferry\u00adman, wait!", "ferryman wait"),
    ],
)
def test_similarity_ignores_spacing_and_stops_in_every_script(one, other):
    assert normal(one) == normal(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("má", "mà"),
        ("ปู", "ปี"),
        ("दिन", "दान"),
        ("重3.5克", "重35克"),
        ("10⁶", "106"),
        ("a b", "ab"),
    ],
)
def test_similarity_keeps_marks_and_numbers_apart(one, other):
    assert normal(one) != normal(other)
