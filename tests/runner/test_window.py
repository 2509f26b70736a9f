"""How much is open at one time, and what is dropped once nobody needs it."""

import sqlite3
from contextlib import closing

import pytest

from pipeline.runner.window import Window
from pipeline.workers.base import ENGINE_CAPACITY
from tests.fakes import FakeEngine


@pytest.fixture
def peaks(monkeypatch):
    """The most tasks that were open, and the most bytes that their items held."""
    found = {"tasks": 0, "bytes": 0}
    measure = Window.measure

    def noting(window, task):
        measure(window, task)
        found["tasks"] = max(found["tasks"], len(window.tasks))
        if len(window.tasks) < 2000:
            held = (len(each.item.added.get("text", "")) for each in window.tasks)
            found["bytes"] = max(found["bytes"], sum(held))

    monkeypatch.setattr(Window, "measure", noting)
    return found


def test_a_split_of_any_size_opens_only_so_many_children(project, peaks):
    project.input(["one"])
    pieces = {"name": "piece", "explode": f"range({4 * ENGINE_CAPACITY}) | list"}
    output = {"path": "out/rows.jsonl", "columns": ["piece"]}
    project.run(steps=[pieces, {"prompt": "{{ piece }}"}], output=output)
    assert project.column("piece") == list(range(4 * ENGINE_CAPACITY))
    assert peaks["tasks"] < 2.1 * ENGINE_CAPACITY


def test_results_of_the_users_code_count_against_the_window(project, monkeypatch, peaks):
    monkeypatch.setattr("pipeline.runner.window.WINDOW_BYTES", 1_000_000)
    monkeypatch.setattr("pipeline.runner.window.LEAST_CALLS", 2)
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.002")
    project.write("mine.py", "def load(row): return 'x' * 100_000")
    project.input([str(number) for number in range(100)])
    ask = {"name": "second", "prompt": "Again {{ prompt }}"}
    steps = [{"name": "first"}, {"name": "text", "python": "mine:load"}, ask]
    assert project.run(steps=steps, run={"batch_size": 1})["rows"]["kept"] == 100
    assert 100_000 <= peaks["bytes"] < 2_000_000


def test_a_reached_target_withdraws_what_is_under_way(project, monkeypatch):
    withdrawn = []
    monkeypatch.setattr(FakeEngine, "withdraw", lambda _, keys: withdrawn.extend(keys))
    project.input(["one"])
    pieces = {"name": "piece", "explode": "range(100) | list"}
    ask = {"prompt": "{{ piece }} {{ '[[slow]]' if piece > 1 else '' }}"}
    project.run(steps=[pieces, ask], target=2, sampling={"max_tokens": 1_000_000})
    assert project.column("piece") == [0, 1]
    assert len(withdrawn) == 98


def test_a_loops_rounds_do_not_pile_up_in_its_rows(project):
    project.input(["one"])
    steps = [{"name": "piece", "explode": "[1, 2]"}, {"vote": "piece"}]
    project.run(steps=[{"while": "true", "rounds": 100, "steps": steps}])
    with closing(sqlite3.connect(project.run_folder / "checkpoint.sqlite")) as db:
        query = "SELECT max(length(place)), max(length(result)) FROM outcomes"
        key, result = db.execute(query).fetchone()
    assert key <= 16 and result < 400  # of which the id, with a number for each round, is 200
