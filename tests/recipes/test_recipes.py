"""The jobs and examples that ship, with the fake engine in their models' place."""

import runpy

import pytest

import pipeline
from pipeline.job import load_job
from pipeline.records import Model
from pipeline.system import hub
from tests.conftest import ROOT

CHECKS = runpy.run_path(str(ROOT / "jobs/checks.py"))


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda file: file.stem)
def test_every_step_of_a_job_works(project, tmp_path, file):
    """Fake text passes few filters, so each `keep` is evaluated and then overruled."""
    job = load_job(file)
    overrides = [f"model={tmp_path / 'model'}", f"output.path={tmp_path / job.output.path.name}"]
    for number, step in enumerate(job.steps or ()):
        if step.kind == "keep":
            overrides.append(f"steps.{number}.keep=({step.keep}) or true")
    summary = pipeline.run(load_job(file, [*overrides, "input.limit=4"]))
    assert summary["state"] == "complete" and summary["rows"]["failed"] == 0
    assert summary["funnel"][-1]["in"] > 0


def test_the_python_example_prints_its_rows(project, tmp_path, monkeypatch, capsys):
    pinned = hub.pin(Model(str(tmp_path / "model")))
    monkeypatch.setattr(hub, "pin", lambda *_, **__: pinned)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    assert "Italy capital=" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("solution", "correct"),
    [("It is 1,200.", True), ("1200.0 in all", True), ("1200, or 12", False), ("None", False)],
)
def test_a_solution_is_judged_by_its_last_number(solution, correct):
    assert CHECKS["is_correct"]({"solution": solution, "answer": 1200}) is correct


def test_an_invented_answer_has_little_support():
    def support(answer):
        card = {"question": "Where does ice float?", "answer": answer}
        return CHECKS["support"]({"note": "Ice floats on water.", "card": card})

    assert [*map(support, ["On water.", "Water with much salt.", "It floats."])] == [1, 0.25, 0]
