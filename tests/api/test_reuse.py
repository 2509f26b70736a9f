"""What one call of `generate` leaves for the next: its answers, and its engine."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from pipeline.api import cache
from tests import fakes

ROWS = [{"word": word} for word in "abc"]
DRAFT = {"name": "draft", "prompt": "{{ word }}", "sampling": {"temperature": 1}}


def generated(result):
    return result.summary["requests"]["generated"]


def loads(project):
    return len(fakes.read_log(project.log, "load"))


def test_only_what_is_new_is_generated_and_the_cache_stays_small(generate, monkeypatch):
    monkeypatch.setattr(cache, "RUN_FOLDERS", 2)
    first = generate(ROWS[:2], steps=[DRAFT])
    longer = generate(ROWS[::-1], steps=[DRAFT, {"prompt": "{{ draft }}"}])
    assert (generated(first), generated(longer)) == (2, 1 + 3)
    assert generated(generate(ROWS[:1], steps=[DRAFT])) == 0
    assert [each.suffix for each in cache.folder().iterdir() if each.is_dir()] == [".run"] * 2
    assert longer.report.exists() and not first.report.exists()
    shutil.rmtree(cache.folder())
    assert list(first["draft"]) == list(longer["draft"])[:0:-1]
    assert generated(generate(ROWS[:2], steps=[DRAFT])) == 2


def test_a_redo_follows_its_call_through_edits_and_leaves_other_calls_alone(generate):
    def drafts(rows, *steps, **flags):
        return list(generate(rows, steps=[DRAFT, *steps], **flags)["draft"])

    other, before = drafts(ROWS[:1]), drafts(ROWS)
    redone = drafts(ROWS, redo="draft")
    assert other == before[:1] != redone[:1]
    assert drafts(ROWS, {"keep": "true"}) == redone
    assert drafts(ROWS, fresh=True) not in (before, redone)
    assert drafts(ROWS[:1]) == other


def test_calls_share_the_cache_at_the_same_time(generate):
    def inner(row):
        return generate([{"prompt": f"[[say {row['word']}!]]"}])[0]["response"]

    steps = [DRAFT, {"name": "inner", "python": inner}]
    with ThreadPoolExecutor() as threads:
        halves = threads.map(lambda row: generate([row], steps=steps)[0]["inner"], ROWS[:2])
    assert list(halves) == ["a!", "b!"]


def test_damaged_answers_are_salvaged(generate):
    generate(ROWS, **DRAFT)
    with cache.answers_file().open("r+b") as file:
        file.write(b"garbage")
    assert generated(generate(ROWS[:2], **DRAFT)) == 0


def test_the_engine_stays_until_another_is_needed(generate, project):
    generate(ROWS, prompt="{{ word }}")
    with pytest.raises(pipeline.JobError, match="regex: the fake engine cannot look ahead"):
        generate(ROWS, prompt="{{ word }}", regex="(?=a)a")
    result = generate(ROWS, prompt="{{ word }}", choices=["yes", "no"])
    assert (loads(project), result.summary["tokens"]["completion"]) == (1, 3)
    generate(ROWS, prompt="2 {{ word }}", run={"batch_size": 2})
    generate(ROWS, prompt="3 {{ word }}", model=fakes.fake_model("other", "other weights"))
    pipeline.unload()
    generate(ROWS, prompt="4 {{ word }}", model="./other")
    assert loads(project) == 4


def test_an_engine_that_failed_is_replaced(generate, monkeypatch):
    monkeypatch.delenv("_PIPELINE_INLINE")
    monkeypatch.setenv("FAKE_LOAD_ERROR", "no weights")
    with pytest.raises(pipeline.JobError, match="no weights"):
        generate(ROWS, **DRAFT)
    monkeypatch.delenv("FAKE_LOAD_ERROR")
    assert len(generate(ROWS, **DRAFT)) == 3


def drafts(generate, rows, step=DRAFT, **keywords):
    result = generate(rows, steps=[step], **keywords)
    return list(result[step["name"]]), generated(result)


def test_a_redo_never_takes_the_answers_of_another_calls_redo(generate, never_twice):
    drafts(generate, ROWS)
    drafts(generate, ROWS[:2], redo="draft")
    assert drafts(generate, ROWS, redo="draft")[1] == 3


@pytest.mark.parametrize("narrowing", [{"input": {"limit": 1}}, {"redo_where": "word == 'a'"}])
@pytest.mark.parametrize("flag", [{"redo": "draft"}, {"fresh": True}])
def test_a_redo_is_narrowed_renamed_and_undone(generate, never_twice, narrowing, flag):
    before, _ = drafts(generate, ROWS)
    redone, cost = drafts(generate, ROWS, **flag, **narrowing)
    assert cost == 1 and redone[0] != before[0]
    renamed = DRAFT | {"name": "text", "gold": "word"}
    for step in DRAFT, renamed:
        assert drafts(generate, ROWS, step) == ([redone[0], *before[1:]], 0)
    undo = {"undo_redo": "text"} if "redo" in flag else {"undo_fresh": True}
    assert drafts(generate, ROWS, renamed, **undo) == (before, 0)
    assert drafts(generate, ROWS)[0][0] == redone[0]


def test_a_redo_of_some_rows_costs_a_new_call_with_more_rows_only_those(generate, never_twice):
    before, _ = drafts(generate, ROWS)
    redone, _ = drafts(generate, ROWS[:1], redo="draft")
    after, cost = drafts(generate, [*ROWS, {"word": "d"}])
    assert cost == 1 and after[:3] == [*redone, *before[1:]]
    with pytest.raises(pipeline.JobError, match="has a --redo to undo"):
        drafts(generate, ROWS, DRAFT | {"prompt": "Other {{ word }}"}, undo_redo="draft")


def test_naming_the_id_costs_a_call_nothing(generate, never_twice):
    before, _ = drafts(generate, ROWS)
    assert drafts(generate, ROWS, input={"id": "word"}) == (before, 0)


def slow(row):
    time.sleep(0.1)
    return time.time_ns()


def test_two_notebooks_make_one_call_and_redo_others_at_once(generate):
    step = {"name": "v", "python": slow}
    with ThreadPoolExecutor() as threads:
        one, other = threads.map(lambda _: drafts(generate, ROWS, step), range(2))
        assert one == other
        redone = list(threads.map(lambda row: drafts(generate, [row], step, redo="v"), ROWS))
    assert [drafts(generate, [row], step) for row in ROWS] == redone
    assert not {values[0] for values, _ in redone} & set(one[0])
