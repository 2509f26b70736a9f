"""`probabilities` and `likelihood` in whole jobs."""

import json
import math
import pickle

import pyarrow.parquet as pq
import pytest

from pipeline.feedback.errors import JobError
from pipeline.records import Answer
from pipeline.records.requests import IMPOSSIBLE
from tests import fakes

LABEL = {"name": "label", "choices": ["billing", "bug"], "probabilities": True}
EASE = {"name": "ease", "likelihood": "{{ prompt }}"}
LOW = "the model is not answering the question"


def metas(project, name):
    return [meta[name] for meta in project.column("_meta")]


def test_the_likeliest_choice_is_the_answer_and_its_figures_can_filter(project):
    project.input(["[[say bug]] [[mass 0.6]]", "[[say billing]]", "unsure"])
    summary = project.run(steps=[LABEL, {"keep": "_meta.label.confidence > 0.98"}])
    assert project.column("label") == ["bug", "billing"]
    assert summary["requests"]["generated"] == 3
    meta = metas(project, "label")[0]
    usual = ["finish_reason", "prompt_tokens", "completion_tokens"]
    assert list(meta) == [*usual, "probabilities", "confidence", "mass"]
    assert list(meta["probabilities"]) == ["billing", "bug"]
    assert sum(meta["probabilities"].values()) == pytest.approx(1)
    assert (meta["confidence"], meta["mass"]) == (meta["probabilities"]["bug"], pytest.approx(0.6))


def test_each_row_may_have_its_own_choices_and_numbers_have_a_mean(project):
    scales = [[1, 2.5, -4], ["1", "nan"], '["x", "x"]', []]
    project.input({"prompt": "Rate it", "scale": scale} for scale in scales)
    project.run(steps=[LABEL | {"choices": "scale"}], output="out/rows.parquet")
    rows = pq.read_table(project.folder / "out/rows.parquet").to_pylist()
    numbers, words, repeated = (row["_meta"]["label"] for row in rows)
    shares = numbers["probabilities"]
    assert numbers["mean"] == pytest.approx(shares["1"] + 2.5 * shares["2.5"] - 4 * shares["-4"])
    assert (words["mean"], repeated["confidence"]) == (None, 1)
    assert "choices must be a list" in project.rejected()[0]["reason"]


def test_scores_are_stored_and_only_what_could_change_them_asks_again(project):
    project.input(["one", "two"])
    assert project.generated(steps=[LABEL, EASE]) == 4
    first = project.rows()
    assert project.generated(sampling={"temperature": 1, "max_tokens": 1, "seed": 3}) == 0
    assert project.rows() == first
    assert project.generated(steps=[LABEL | {"choices": ["billing", "other"]}, EASE]) == 2
    assert project.generated(steps=[LABEL, EASE | {"likelihood": "{{ prompt }}!"}]) == 2
    assert project.generated(steps=[LABEL | {"probabilities": False}]) == 2
    project.job(steps=[LABEL, EASE])
    redone = json.loads(project.cli("run", "--redo", "ease", "--json").stdout)
    assert redone["requests"] == {"generated": 2, "reused": 2}
    assert "8 of" in project.cli("prune", "--yes").output
    assert project.cli("export").exit_code == 0
    assert (project.generated(), project.rows()) == (0, first)


def test_with_thinking_each_sample_reasons_and_a_cut_one_is_retried(project):
    project.input([f"[[flaky]] {number}" for number in range(8)] + ["[[long]]"])
    step = LABEL | {"thinking": True, "retries": 12, "sampling": {"temperature": 1, "n": 2}}
    assert project.generated(steps=[step]) > 16 + 2 * 13
    assert all(text.startswith("thinking of") for text in project.column("label_reasoning"))
    assert len({meta["confidence"] for meta in metas(project, "label")}) == 16
    assert "while still reasoning" in project.rejected()[0]["reason"]


def test_a_likelihood_with_no_prompt_ignores_the_rows_request(project, submitted):
    project.input([{"prompt": "Ask", "system": "Be", "text": text} for text in ("ab cde", "")])
    alone, given = (
        {"likelihood": "{{ text }}."},
        {"prompt": "{{ prompt }}", "likelihood": "{{ text }}"},
    )
    project.run(steps=[alone | {"name": "alone"}, given | {"name": "given"}])
    assert project.column("alone") == [{"logprob": -6, "tokens": 2, "perplexity": math.exp(3)}]
    assert project.rejected()[0]["reason"] == "the text to score is empty"
    first, last = submitted[0][0], submitted[-1][0]
    assert (first.messages, first.trusted) == ([], ((0, 6, 7),))
    assert last.messages == [{"role": "user", "content": "Ask"}]
    assert pickle.loads(pickle.dumps(first)) == first


def test_extreme_scores_stay_finite(project, monkeypatch):
    given = {"far": [-5000.0, -5001.0], "never": [IMPOSSIBLE] * 2}

    def extreme(score, *_):
        likelihoods = given[score.messages[0]["content"]] if score.choices else [-5000.0]
        return Answer(score.key, likelihoods=likelihoods, scored_tokens=1)

    monkeypatch.setattr(fakes, "_scored", extreme)
    project.input(list(given))
    project.run(steps=[LABEL, EASE])
    shares = metas(project, "label")[0]["probabilities"]
    assert max(shares.values()) == pytest.approx(1 / (1 + math.exp(-1)))
    assert 1e300 < project.column("ease")[0]["perplexity"] < math.inf
    assert "no probability" in project.rejected()[0]["reason"]


@pytest.mark.parametrize(("low", "warnings"), [(2, 0), (3, 1)])
def test_low_mass_in_most_rows_is_told_once(project, low, warnings):
    project.input(f"[[mass {0.01 if number < low else 0.5}]] {number}" for number in range(5))
    project.job(steps=[LABEL])
    assert project.cli("run").stderr.count(LOW) == warnings


def test_a_preview_shows_what_was_scored_and_estimates_the_rest(project):
    project.input(f"[[say bug]] [[mass 0.05]] {number}" for number in range(9))
    project.job(steps=[EASE, LABEL])
    shown = project.cli("preview", "--rows", "2")
    assert "(text to score): [[say bug]]" in shown.stdout and "; mass 5.0%" in shown.stdout
    assert "The rest is about 14 requests" in shown.stdout and LOW in shown.stderr
    assert project.generated() == 14


def test_a_likelihood_is_no_conversation_to_export_and_changes_no_answer(project):
    project.input(["Hi"])
    answer = {"name": "answer", "prompt": "{{ prompt }}", "sampling": {"temperature": 1}}
    project.run(steps=[answer])
    text, ease = project.column("answer")[0], EASE | {"prompt": "{{ prompt }}"}
    project.run(
        steps=[ease, answer, ease | {"name": "again"}], output={"path": "chat", "format": "chat"}
    )
    assert project.rows("chat/train.jsonl")[0]["messages"][-1]["content"] == text
    with pytest.raises(JobError, match="give prompt and completion"):
        project.run(steps=[ease])
    project.run(steps=[LABEL])
    assert project.rows("chat/train.jsonl")[0]["messages"][-1]["content"] in LABEL["choices"]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"probabilities": True, "regex": "a"}, "probabilities needs choices"),
        (LABEL | {"turns": ["a"]}, "probabilities scores one answer"),
        (EASE | {"choices": ["a"]}, "only one of choices and likelihood"),
        (EASE | {"turns": ["a"]}, "only one of turns and likelihood"),
        (EASE | {"system": "a"}, "scores its text alone"),
        (EASE | {"likelihood": "{{ promt }}"}, "likelihood: promt is undefined"),
        ({"turns": {"count": 1, "user": LABEL | {"prompt": "a"}}}, "a simulated user writes"),
    ],
)
def test_a_senseless_combination_is_refused(project, step, cause):
    project.input(["a"])
    with pytest.raises(JobError, match=rf"job.yaml:\d+: .*{cause}"):
        project.run(steps=[step])


def test_a_large_share_of_next_to_no_mass_is_no_confidence(project):
    project.input(f"[[say yes]] [[mass {mass}]]" for mass in (0.9, 0.002, 0.0009))
    project.run(choices=["yes", "no"], probabilities=True)
    found = [meta["response"]["confidence"] for meta in project.column("_meta")]
    assert found == pytest.approx([1, 1, 0], abs=0.011)
