import json
import os
import signal

import pytest

from tests import fakes

PROMPTS = [f"steps.label.prompt={{{{ id }}}} [[say {{{{ {name} }}}}]]" for name in ("old", "new")]


def vary(*pairs):
    return [part for pair in pairs for part in ("--vary", pair)]


def compared(project, *arguments):
    result = project.cli("compare", "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["variants"]


@pytest.fixture
def judge(project):
    """Of 40 rows, the old prompt gets every other right, and the new one all but every tenth."""
    project.input(
        {"id": n, "want": "a", "old": "ab"[n % 2], "new": "a" if n % 10 else "b c"}
        for n in range(40)
    )
    label = {"name": "label", "prompt": "{{ id }}", "gold": "want"}
    project.job(steps=[label, {"keep": "label == 'a'"}])
    return project


def test_the_better_prompt_is_named(judge):
    old, new = compared(judge, *vary(*PROMPTS))
    assert [each["metrics"]["label"]["accuracy"] for each in (old, new)] == [0.5, 0.9]
    assert (old["yield"], new["yield"], new["rows"]["filtered"]) == (0.5, 0.9, 4)
    assert new["cost"] == {"requests": 40, "prompt_tokens": 164, "completion_tokens": 44}
    assert old["differences"] == {}
    assert new["differences"]["label"]["accuracy"] == pytest.approx(0.4)
    assert "#2 is better than #1: +40.0 points" in judge.cli("compare", *vary(*PROMPTS)).stdout
    few = judge.cli("compare", *vary(*PROMPTS), "--limit", "4").stdout
    assert "+25.0 points" in few and "Too few rows to tell" in few


def test_scored_choices_are_compared_as_written_ones_are(judge):
    scoring = ["--set", "steps.label.choices=[a, b]", "--set", "steps.label.probabilities=true"]
    wrong = PROMPTS[0].replace("{{ old }}", "b")
    right, other = compared(judge, *scoring, *vary(PROMPTS[0], wrong))
    assert [each["metrics"]["label"]["accuracy"] for each in (right, other)] == [0.5, 0]
    assert right["cost"]["completion_tokens"] == 0


def test_only_rows_that_both_counted_are_paired(judge):
    tests = ("true", "id % 2", "false")
    arguments = vary(*(f"steps.label.when={test}" for test in tests))
    _, odd, none = compared(judge, "--set", PROMPTS[0], *arguments)
    assert odd["metrics"]["label"]["accuracy"] == 0
    assert (odd["differences"]["label"]["rows"], odd["differences"]["label"]["accuracy"]) == (20, 0)
    assert none["differences"] == {}
    assert "#3: No row was counted" in judge.cli("compare", *arguments).stdout


def test_keys_multiply_in_one_engine_and_a_run_reuses_the_answers(judge):
    fakes.fake_model(judge.folder / "other", "other weights")
    results = compared(judge, *vary("model=./model", PROMPTS[0], "model=./other", PROMPTS[1]))
    assert [each["vary"]["model"] for each in results] == ["./model"] * 2 + ["./other"] * 2
    assert len(fakes.read_log(judge.log, "load")) == 1
    assert not (judge.folder / "out/rows.jsonl").exists()
    result = judge.cli("run", "--json", "--set", "model=./other", "--set", PROMPTS[1])
    assert json.loads(result.stdout)["requests"] == {"generated": 0, "reused": 40}


def test_cost_is_what_a_first_run_pays(project):
    project.input(["one", "one", "two words"])
    steps = [{"name": "answer"}, {"best": "answer | length", "by": "prompt"}]
    first = project.run(steps=steps)
    stored, short = compared(project, *vary("sampling.max_tokens=512", "sampling.max_tokens=2"))
    assert stored["generated"] == 0 and stored["metrics"] == {}
    assert list(stored["cost"].values()) == [2, 5, first["tokens"]["completion"]]
    assert (short["generated"], short["cost"]["completion_tokens"]) == (2, 4)


def test_the_job_is_left_as_it_was(judge):
    judge.run(target=3, steps=[{"name": "label", "prompt": "{{ id }}", "gold": "want"}])
    files = [judge.folder / "out/rows.jsonl", judge.run_folder / "report.html"]
    before = judge.status(), [file.read_bytes() for file in files]
    assert [each["rows"]["kept"] for each in compared(judge, *vary(*PROMPTS))] == [40, 40]
    assert (judge.status(), [file.read_bytes() for file in files]) == before
    assert judge.generated() == 0 and len(judge.rows()) == 3


def test_a_variant_that_fails_is_a_result(judge):
    text = judge.cli(
        "compare", *vary(PROMPTS[0], "steps.label.prompt=no [[error]]\n\x1b[2J")
    ).stdout
    assert "The commonest failure of #2" in text and "#2 is worse than #1: -50.0" in text
    assert "[[error]]\\n\\x1b[2J" in text


def test_an_interrupted_comparison_keeps_its_answers(judge, monkeypatch):
    step = fakes.FakeEngine.step

    def interrupting(engine):
        if engine.usage.steps == 5:  # in the second variant
            os.kill(os.getpid(), signal.SIGINT)
        return step(engine)

    arguments = [*vary(*PROMPTS), "--set", "run.batch_size=10"]
    with monkeypatch.context() as patch:
        patch.setattr(fakes.FakeEngine, "step", interrupting)
        result = judge.cli("compare", *arguments)
    assert result.exit_code == 130 and "goes on from here" in result.stderr
    old, new = compared(judge, *arguments)
    assert old["generated"] == 0 and new["generated"] <= 20 and new["cost"]["requests"] == 40


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([], "nothing to compare"),
        (["sampling.seed=1", "sampling.top_k=2"], "nothing to compare"),
        (["sampling.seed"], "--vary sampling.seed: expected KEY=VALUE"),
        (["sampling.sed=1", "sampling.sed=2"], "--vary: sampling.sed: unknown key"),
        (["steps.labl.prompt=a", "steps.labl.prompt=b"], "--vary steps.labl.prompt: no item"),
        (["sampling.seed=1", "sampling.seed=x"], "in the variant sampling.seed=x"),
        ([PROMPTS[0], "steps.label.prompt={{ nwe }}"], "nwe is undefined"),
        (["model=./model", "model=./absent"], "in the variant model=./absent"),
        (["input.limit=1", "input.limit=2"], "the same rows"),
        (["run.batch_size=1", "run.batch_size=2"], "pipeline bench"),
        (["output=a.jsonl", "output=b.jsonl"], "path cannot vary"),
        ([f"sampling.{key}={n}" for key in ("seed", "top_k") for n in range(6)], "36 variants"),
    ],
)
def test_a_wrong_variant_is_refused_before_any_generation(judge, pairs, message):
    result = judge.cli("compare", *vary(*pairs))
    assert result.exit_code == 2 and message in result.stderr
    assert judge.requests() == []
