"""What a request says of the later steps that will begin as it does."""

import pytest

from pipeline.records.requests import Reuse
from pipeline.steps import plan
from pipeline.steps.reuse import reused_beginnings
from tests import fakes

DOC = "A long document. " * 10
ROW = {"doc": DOC, "page": {"text": DOC}, "copy": DOC, "other": "Another text. " * 10, "tag": "x"}
ASK = {"prompt": "{{ doc }}|Ask."}
JUDGE = {"prompt": "{{ doc }}|Judge {{ s0 }}"}
SHARED = len(DOC) + 1


def named(steps):
    asks = ("prompt", "messages", "turns")
    return [
        {"name": f"s{number}", **step} if any(key in step for key in asks) else step
        for number, step in enumerate(steps)
    ]


@pytest.fixture
def hints(project, submitted):
    def run(*steps, row=ROW, **keys):
        project.input([row])
        assert not project.run(steps=named(steps), **keys)["rows"]["failed"]
        return [request.reuse for block in submitted for request in block]

    return run


@pytest.mark.parametrize(
    "later",
    [
        JUDGE,
        {"prompt": "{{doc}}|{{s0}}"},
        {"prompt": "{{ copy }}|Judge"},
        {"prompt": "{{ page.text }}|Judge {{ s0 | upper }}"},
        {"prompt": "{% if tag %}{{ doc }}|Judge {{ s0 }}{% endif %}"},
        {"messages": [{"role": "user", "content": "{{ doc }}|Judge"}]},
        {"messages": "[{'role': 'user', 'content': doc ~ '|Judge'}]"},
        {"turns": ["{{ doc }}|Judge"]},
        {"turns": "[doc ~ '|Judge']"},
        JUDGE | {"choices": ["yes", "no"], "probabilities": True},
        JUDGE | {"likelihood": "{{ s0 }}"},
    ],
)
def test_the_rendered_text_decides(hints, later):
    assert hints(ASK, later) == [Reuse((SHARED,), 2), None]


@pytest.mark.parametrize(
    "steps",
    [
        [ASK],
        [ASK, {"prompt": "Judge {{ doc }}"}],
        [ASK, {"prompt": "{{ other }}"}],
        [ASK, {"prompt": "{{ s0 }}{{ doc }}"}],
        [ASK, JUDGE | {"system": "Be strict."}],
        [ASK, JUDGE | {"model": "./second"}],
        [{"prompt": DOC + "{{ tag }} Ask."}, {"prompt": DOC + "{{ tag }} Judge."}],
        [ASK, {"name": "top", "best": "s0 | length", "by": "tag"}, JUDGE],
    ],
)
def test_nothing_is_held_that_no_step_would_use(project, hints, steps):
    fakes.fake_model(project.folder / "second")
    (project.folder / "second" / "config.json").write_text('{"another": 1}')
    assert not any(hints(*steps))


def test_optimize_false_holds_nothing_and_changes_no_key(project, hints):
    assert not any(hints(ASK, JUDGE, run={"optimize": False}))
    assert project.generated(run={"optimize": True}) == 0


def test_each_later_step_has_its_own_length(hints):
    system = {"system": "{{ doc }}"}
    found = hints(
        system | {"prompt": "{{ other }}Ask."},
        {"prompt": "Unrelated"},
        system | {"prompt": "{{ other }}Judge."},
        system | {"prompt": "Rate."},
    )
    lengths = len(DOC), len(DOC + ROW["other"])
    assert found == [Reuse(lengths, 4), None, Reuse(lengths[:1], 4), None]


def test_a_rows_own_request_is_compared_too(hints):
    found = hints({"name": "s0"}, {"prompt": "{{ prompt }}|Judge"}, row={"prompt": DOC})
    assert found == [Reuse((len(DOC),), 2), None]


def test_a_loop_holds_what_its_rounds_do_not_change(hints):
    body = [{"name": "draft", "prompt": "{{ doc }}|{{ draft or '' }} {{ round }}"}]
    assert hints({"while": "true", "rounds": 2, "steps": body}) == [Reuse((SHARED,), 3)] * 2


def test_a_simulated_user_holds_its_document_between_turns(hints):
    user = {"prompt": "{{ doc }}|{{ history }}"}
    assert hints({"turns": {"count": 2, "user": user}}) == [Reuse((SHARED,), 2), None] * 2


def test_a_later_template_that_fails_does_so_at_its_own_step(project, submitted):
    project.input([ROW])
    project.run(steps=named([ASK, {"prompt": "{{ doc }}|{{ page.missing }}"}]))
    assert submitted[0][0].reuse == Reuse((SHARED,), 2)
    assert [row["step"] for row in project.rejected()] == ["s1"]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([ASK, {"prompt": "{{ s0 }}"}, JUDGE, {"prompt": "{{doc}}"}], {"s0": ["s2", "s3"]}),
        ([{"prompt": "{{ page.text }}a"}, {"prompt": "{{page.text}}b"}], {"s0": ["s1"]}),
        ([ASK, {"prompt": "{{ other }}"}], {}),
        ([{"while": "true", "rounds": 2, "steps": named([ASK])}], {"s0": ["s0"]}),
        ([{"while": "true", "rounds": 2, "steps": named([ASK, JUDGE])}], {"s0": ["s1"]}),
    ],
)
def test_the_plan_says_which_steps_reuse_a_beginning(hints, monkeypatch, steps, expected):
    found = []
    monkeypatch.setattr(plan, "plan_reuse", lambda s: found.append(reused_beginnings(s)))
    hints(*steps)
    assert found[-1] == expected
