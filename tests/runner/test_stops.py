"""A stopped run has something to show, and an edit keeps what it can."""

import json
import random
from dataclasses import replace

import pytest

from pipeline.runner.walk import Walk
from tests.fakes import BUDGET, FakeEngine


def stop_when(project, monkeypatch, condition):
    """Interrupt the run once the engine's usage and its count of answers satisfy this."""
    step, turn, answers, due = FakeEngine.step, Walk.tick, [], []

    def counted(engine):
        answers.extend(finished := [] if due else step(engine))
        due.extend([True] * condition(engine.usage, len(answers)))
        return finished

    def interrupted(walk, *arguments):
        if due:
            raise KeyboardInterrupt
        turn(walk, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(FakeEngine, "step", counted)
        patch.setattr(Walk, "tick", interrupted)
        return json.loads(project.cli("run", "--json").stdout)


def test_short_nights_add_up_to_long_answers(project, monkeypatch):
    project.input([f"{n} [[slow]]" for n in range(3)])
    project.job(sampling={"max_tokens": 100})
    for _ in range(3):
        assert stop_when(project, monkeypatch, lambda usage, _: usage.steps == 30)["rows"][
            "pending"
        ]
    assert project.run()["requests"] == {"generated": 3, "reused": 0}
    assert [each["resumed"] for each in project.requests()[::3]] == [0, 30, 60, 90]


def test_unfinished_answers_are_saved_as_the_run_goes(project, monkeypatch):
    monkeypatch.setattr("pipeline.executor.engine.SAVE_SECONDS", 0.1)
    monkeypatch.setattr("pipeline.executor.engine.EngineBackend.stop", lambda self: [])
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.02")
    project.input(["[[slow]]"])
    project.job(sampling={"max_tokens": 60})
    stop_when(project, monkeypatch, lambda usage, _: usage.steps == 50)
    project.run()
    assert project.requests()[-1]["resumed"] > 0


@pytest.mark.parametrize("temperature", [0, 1])
def test_another_max_tokens_keeps_what_stopped_and_continues_what_was_cut(project, temperature):
    def resumed(limit):
        before = len(project.requests())
        project.run(sampling={"max_tokens": limit, "temperature": temperature})
        assert [meta["response"]["completion_tokens"] for meta in project.column("_meta")] == [
            1,
            limit,
        ]
        return [each["resumed"] for each in project.requests()[before:]]

    project.input(["[[say short]]", "[[long]]"])
    assert [resumed(n) for n in (20, 30, 20, 10, 30, 10)] == [[0, 0], [20], [], [0], [], []]


def test_a_cut_answer_with_no_tokens_to_go_on_from_is_asked_again(project, monkeypatch):
    step = FakeEngine.step
    monkeypatch.setattr(FakeEngine, "step", lambda e: [replace(a, tokens=None) for a in step(e)])
    project.input(["[[long]]"])
    project.run(sampling={"max_tokens": 20})
    project.run(sampling={"max_tokens": 30})
    assert project.column("_meta")[0]["response"]["completion_tokens"] == 30


def test_a_row_that_succeeded_on_a_retry_keeps_that_answer(project):
    project.input([f"row {n}" for n in range(40)])
    keys = {"regex": "a( [a-z]){1,4}", "retries": 1, "run": {"max_error_rate": 1}}
    first = project.run(sampling={"temperature": 1, "max_tokens": 3}, **keys)
    before = project.rows()
    assert first["requests"]["generated"] - 40 > first["rows"]["failed"] > 0
    second = project.run(sampling={"temperature": 1, "max_tokens": 9})
    assert second["requests"]["generated"] == first["rows"]["failed"]
    assert second["rows"]["kept"] == 40 and all(row in project.rows() for row in before)


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_unread_value_regenerates_only_sampled_answers(project, temperature):
    project.input([{"prompt": text, "label": 0} for text in "ab"])
    project.run(sampling={"temperature": temperature})
    project.input([{"prompt": text, "label": 1} for text in "ab"])
    assert project.generated() == 2 * temperature


def test_a_row_refused_for_memory_is_tried_again(project):
    project.input(["a", f"[[large {BUDGET}]]"])
    assert project.run(run={"memory": "1GB"})["rows"]["failed"] == 1
    assert project.run(run=None)["requests"] == {"generated": 1, "reused": 1}
    assert project.run()["rows"]["kept"] == 2


def test_rows_that_are_decided_in_order_go_in_blocks_that_start_small(project, submitted):
    project.input([f"row {n}" for n in range(3000)])
    project.run(steps=[{}, {"dedup": "{{ response }}"}])
    blocks = [request.block for block in submitted for request in block]
    assert blocks == sorted(blocks) and blocks.count(blocks[-200]) > 100
    assert all(blocks.count(blocks[n]) <= 1 + n / 15 for n in range(0, 3000, 7))


def test_a_row_that_is_through_a_slow_step_goes_first(project, monkeypatch):
    project.write("m.py", "import time\ndef f(row):\n    time.sleep(0.02)\n    return time.time()")
    project.input([f"row {n}" for n in range(2000)])
    again = {"name": "again", "prompt": "{{ prompt }} again"}
    project.job(steps=[{}, {"python": "m:f", "name": "f"}, again])
    summary = stop_when(project, monkeypatch, lambda _, answers: answers >= 2030)
    assert summary["rows"]["kept"] == summary["requests"]["generated"] - 2000 >= 30


def test_a_long_answer_holds_back_only_rows_that_might_be_past_the_target(project, monkeypatch):
    project.input(["[[slow]]", *(f"row {n}" for n in range(500))])
    project.job(sampling={"max_tokens": 1000}, target=200)
    assert stop_when(project, monkeypatch, lambda _, answers: answers >= 199)["rows"]["kept"] == 199
    project.run()
    assert project.column("prompt") == ["[[slow]]", *(f"row {n}" for n in range(199))]


@pytest.mark.parametrize("seed", range(8))
def test_a_target_keeps_the_first_rows_in_whatever_order_they_end(project, seed):
    rng = random.Random(seed)
    project.input([f"{n}" + " [[slow]]" * (rng.random() < 0.2) for n in range(120)])
    steps = [{}, {"keep": f"response | length > {rng.choice([0, 35])}"}]
    sampling, target = {"temperature": 1, "n": rng.randint(1, 3)}, rng.randint(1, 60)
    rows = project.run(steps=steps, sampling=sampling, target=target)["rows"]
    first = project.rows()
    assert project.run(fresh=True, run={"batch_size": 1})["rows"] == rows
    project.run(target=None)
    assert project.rows()[:target] == first
