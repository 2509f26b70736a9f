"""A `python` step's options, and a function that drops its row or asks the model."""

import pytest

import pipeline
from tests.fakes import FakeEngine

SHOUT = """
import pipeline

def step(row, column: str, marks: int = 1):
    if not row[column]:
        raise pipeline.Drop("nothing to shout")
    answer = yield pipeline.Ask(f"[[say {row[column]}]]", sampling={"max_tokens": 8})
    return answer.upper() + "!" * marks
"""


@pytest.fixture
def own(project):
    """`own.step` makes the job one step, whose function has that body or is that module."""

    def step(*lines, **keys):
        source = lines[0]
        if "def step" not in source:
            body = "\n    ".join(lines)
            source = f"import os, random\nfrom pipeline import Ask\ndef step(row):\n    {body}\n"
        project.write("mine.py", source)
        project.job(steps=[{"name": "result", "python": "mine:step", **keys}])

    project.input([{"id": 1, "word": "tide"}, {"id": 2, "word": ""}])
    project.step = step
    return project


def test_a_function_takes_options_asks_and_drops(own):
    own.step(SHOUT, **{"with": {"column": "word", "marks": 3}})
    summary = own.run()
    assert own.column("result") == ["TIDE!!!"]
    assert [(row["status"], row["reason"]) for row in own.rejected()] == [
        ("filtered", "nothing to shout")
    ]
    assert summary["requests"] == {"generated": 1, "reused": 0}
    flow = {"step": "result", "in": 2, "out": 1, "filtered": 1, "failed": 0}
    assert summary["funnel"] == [flow | {"requests": 1, "prompt_tokens": 3, "completion_tokens": 1}]


def test_an_edit_asks_only_what_is_new(own):
    own.job(sampling={"temperature": 1})
    own.step(SHOUT, **{"with": {"column": "word"}})
    own.run()
    own.step(SHOUT, **{"with": {"column": "word", "marks": 2}})
    assert own.generated() == 0 and own.column("result") == ["TIDE!!"]
    longer = SHOUT.replace("    answer =", "    yield pipeline.Ask('first')\n    answer =")
    own.step(longer, **{"with": {"column": "word"}})
    assert own.generated() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "word", "mark": 2}, "has no option mark; it takes column, marks"),
        ({"column": "word", "marks": "two"}, "option marks: should be a valid integer"),
        ({"column": 5}, "option column: should be a valid string"),
        ({}, "missing a required argument: 'column'"),
    ],
)
def test_options_are_checked_before_anything_is_generated(own, options, message):
    own.write("mine.py", SHOUT)
    own.job(steps=[{"prompt": "{{ word }}"}, {"name": "b", "python": "mine:step", "with": options}])
    with pytest.raises(
        pipeline.JobError, match=rf"job.yaml:\d+: steps.1.(with|python): .*{message}"
    ):
        own.run()
    assert not own.requests()


HINTED = """
from __future__ import annotations
import functools
from pathlib import Path

def plain(row: OnlyForCheckers, file: Path, times: int, given=None):
    return file.read_text() * times

class Object:
    def __call__(self, row, file: Path, times: int):
        return plain(row, file, times)

@functools.wraps(plain)
def passing_on(*arguments, **options):
    return plain(*arguments, **options)

"""


@pytest.mark.parametrize(
    "function", ["plain", "Object()", "functools.partial(plain, given=1)", "passing_on"]
)
def test_an_option_comes_as_hinted_and_a_file_that_it_names_is_watched(own, function):
    own.write("job/mine.py", f"{HINTED}step = {function}")
    own.file = own.folder / "job/job.yaml"
    own.job(model=None, input="../in.jsonl", output="../out/rows.jsonl")
    step = {"name": "result", "python": "mine:step", "with": {"file": "../a.txt", "times": "2"}}
    for text in "a", "bc":
        own.write("a.txt", text)
        own.run(steps=[step])
        assert own.column("result") == [text * 2] * 2
    with pytest.raises(pipeline.JobError, match="option times"):
        own.run(steps=[step | {"with": {"file": "a", "times": "two"}}])


WRAPPED = """
import functools
from pipeline import Ask

def asking(row, word):
    return (yield Ask(f"[[say {word}]]"))

class Object:
    def __call__(self, row):
        return (yield Ask("[[say ok]]"))

@functools.wraps(asking)
def supplying(row):
    return asking(row, "ok")

"""


@pytest.mark.parametrize(
    "function",
    ["Object()", "supplying", "functools.partial(asking, word='ok')", "lambda r: asking(r, 'ok')"],
)
def test_whatever_returns_a_generator_can_ask(own, function):
    own.step("return 1")
    own.write("mine.py", f"{WRAPPED}step = {function}")
    own.run()
    assert own.column("result") == ["ok", "ok"]


def test_a_generator_stays_in_its_process(own):
    own.input([{"id": number} for number in range(8)])
    own.step(
        "for _ in range(5): yield Ask(str(random.random()))", "return os.getpid()", concurrency=3
    )
    assert own.generated() == 8 * 5
    assert len(set(own.column("result"))) > 1


def test_running_a_generator_again_has_a_timeout_for_each_yield(own, monkeypatch):
    own.input([{"id": 1}])
    slowly = "for turn in range(4): __import__('time').sleep(0.6); yield Ask(str(turn))"
    own.step(slowly, "return os.environ['IS_MENDED']", timeout="2s")
    assert own.run()["rows"]["failed"] == 1
    monkeypatch.setenv("IS_MENDED", "yes")
    assert own.run(retry_failed=True)["rows"]["kept"] == 1


def test_a_generator_whose_ask_failed_is_closed(own):
    own.step(
        "try: yield Ask('[[error]]' if row['id'] == 1 else 'a')",
        "finally: globals().setdefault('closed', []).append(row['id'])",
        "for turn in range(3): yield Ask(str(turn))",
        "return sorted(closed)",
    )
    own.run()
    assert own.column("result") == [[1, 2]]


def test_preview_does_not_take_rows_that_wait_for_a_function_for_done(own):
    own.input([{"id": number} for number in range(20)])
    own.step("return (yield Ask(str(row['id'])))")
    assert "your own code has yet to make" in own.cli("preview", "--rows=2").stdout


def test_a_prompt_is_plain_text(own):
    own.input([{"text": "{{ 7 * 7 }} {% raw %}\n"}])
    own.step("return (yield Ask(row['text'], system='notes.md'))")
    own.run()
    assert own.requests()[0]["messages"] == [
        {"role": "system", "content": "notes.md"},
        {"role": "user", "content": "{{ 7 * 7 }} {% raw %}\n"},
    ]


def test_the_answer_is_what_the_column_would_hold(own):
    source = """
from pipeline import Ask
from pydantic import BaseModel

class Card(BaseModel):
    size: int

def add(a: int, b: int):
    "Adds."
    return a + b

def step(row):
    return (yield [
        Ask('[[say {"size": 3}]]', schema=Card),
        Ask('[[say [1]]]', schema={"type": "array"}),
        Ask("[[say b]]", choices=["a", "b"], probabilities=True),
        Ask(messages=[{"role": "user", "content": "[[say c]]"}]),
        Ask(turns=["[[say d]]", "[[say e]]"]),
        Ask('[[call add {"a": 1, "b": 2}]]', tools=[add]),
    ])
""".replace("[[say [1]]]", "[[say [1] ]]")
    own.step(source)
    own.run()
    *answers, _ = own.column("result")[0]
    assert answers == [{"size": 3}, [1], "b", "c", ["d", "e"]]
    assert "3" in own.prompts()  # the tool's result


def test_a_list_is_asked_side_by_side_and_each_is_sampled_anew(own):
    own.step("yield []", "return (yield [Ask('a')] * 5)", sampling={"temperature": 1})
    own.run()
    assert [len(set(answers)) for answers in own.column("result")] == [5, 5]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("yield 'text'", "yield a pipeline.Ask or a list of them, not a str"),
        ("yield Ask('a', colour=1)", "Ask.colour: unknown key"),
        ("yield Ask('a', max_tokens=1)", "it belongs under sampling"),
        ("yield Ask('a', sampling={'top_p': 7})", "Ask.sampling.top_p: Input should be less"),
        ("yield Ask('a', sampling={'n': 2})", "yield a list of them"),
        ("yield Ask('a', model='org/other')", "an Ask's model must be that of a step"),
        ("yield Ask('a', regex='(')", "its Ask is wrong"),
        ("yield Ask(7)", "an Ask's prompt must be text, not 7"),
        ("yield Ask()", "an Ask needs a prompt"),
        ("yield [Ask('a'), Ask('[[error]]')]", "fake"),
        ("yield Ask('a'); 1 / 0", "ZeroDivisionError"),
        ("yield Ask('a'); os._exit(3)", "its process ended"),
        ("yield Ask('a'); __import__('time').sleep(99)", "more than its timeout"),
        ("[(yield Ask('a')), 0]\n        while True: yield []", "has yielded 1,000 times"),
    ],
)
def test_a_fault_costs_one_row(own, line, reason):
    own.step("if row['id'] == 2:", f"    {line}", "return (yield Ask('[[say ok]]'))", timeout="2s")
    own.run()
    assert own.column("result") == ["ok"]
    assert reason in own.rejected()[0]["reason"]


def test_a_function_runs_once_and_again_only_after_a_restart(own):
    own.step(
        "open(os.path.dirname(__file__) + '/starts', 'a').write('.')",
        "for turn in range(5): yield Ask(f'{turn} {row[\"id\"]}')",
    )
    assert own.generated() == 10
    assert (own.folder / "starts").read_text() == ".."


def test_a_function_that_asks_at_random_never_gets_another_questions_answer(own, monkeypatch):
    own.step(
        "words = [f'w{random.random()}' for _ in range(3)]",
        "answers = []",
        "for word in words: answers.append((yield Ask(f'[[say {word}]]')))",
        "return answers == words",
    )
    steps = 0

    def step(engine, plain=FakeEngine.step):
        nonlocal steps
        steps += bool(engine.pending)
        if steps == 2:
            steps += 1
            raise KeyboardInterrupt
        return plain(engine)

    monkeypatch.setattr("tests.fakes.FakeEngine.step", step)
    with pytest.raises(KeyboardInterrupt):
        own.run()
    own.run()
    assert own.column("result") == [True, True]


def test_text_that_may_come_from_a_truncated_answer_is_marked(own):
    own.step(
        "answer = yield Ask('[[long]]', sampling={'max_tokens': 3})",
        "return {'text': answer, 'length': len(answer)}",
    )
    own.run()
    assert own.column("_meta")[0]["truncated_columns"] == ["result.text"]


def test_redo_asks_again_where_it_is_told_to(own):
    own.step("return (yield Ask('a'))", sampling={"temperature": 1})
    own.run()
    before = own.column("result")
    pipeline.run(own.file, redo="result", redo_where="id == 2")
    after = own.column("result")
    assert after[0] == before[0] and after[1] != before[1]


def test_a_function_that_asks_needs_a_model(own):
    own.step("yield Ask('a')")
    with pytest.raises(pipeline.JobError, match="its function asks a model, so give one"):
        own.run(model=None)


def test_a_function_in_the_callers_process_can_ask(own):
    def step(row, suffix):
        return (yield pipeline.Ask(f"[[say {row['word']}]]")) + suffix

    steps = [{"name": "result", "python": step, "with": {"suffix": "s"}}]
    keys = {"model": str(own.folder / "model"), "output": str(own.folder / "o.jsonl")}
    assert list(pipeline.generate([{"word": "tide"}], steps=steps, **keys)["result"]) == ["tides"]
