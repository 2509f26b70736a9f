"""The jobs and examples that ship, with the fake engine in their models' place."""

import runpy

import pytest
import yaml

import pipeline
from pipeline.job import load_job
from pipeline.system import hub
from tests.conftest import ROOT

CHECKS = runpy.run_path(str(ROOT / "jobs/checks.py"))


@pytest.mark.parametrize("file", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda file: file.stem)
def test_every_step_of_a_job_works(project, tmp_path, file):
    """Fake text passes few filters, so whatever could drop a row is evaluated, then overruled."""
    file = project.shipped(file.stem)
    job = load_job(file)
    overrides = [f"model={tmp_path / 'model'}", f"output.path={tmp_path / job.output.path.name}"]
    for number, step in enumerate(job.steps or ()):
        if otherwise := {"keep": "true", "vote": "0", "explode": "['text']"}.get(step.kind):
            written = getattr(step, step.kind)
            overrides.append(f"steps.{number}.{step.kind}=({written}) or {otherwise}")
        if getattr(step, "accept", None):
            overrides.append(f"steps.{number}.accept=({step.accept}) or true")
        if getattr(step, "model", None) and step.model.name:
            overrides.append(f"steps.{number}.model.name={tmp_path / 'model'}")
    summary = pipeline.run(load_job(file, [*overrides, "input.limit=4"]))
    assert summary["state"] == "complete" and summary["rows"]["failed"] == 0
    assert summary["funnel"][-1]["in"] > 0


def test_the_python_example_prints_its_rows(project, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hub, "pin", lambda model: model)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    assert "Italy | capital=" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("def half(x): return x / 2", None),
        ("def half(x): return x // 2", "AssertionError: half(3) == 1.5 is not true"),
        ("def halve(x): pass", "NameError: name 'half' is not defined"),
        ("raise SystemExit", "It exits before its tests have run."),
    ],
)
def test_code_is_told_the_first_way_in_which_it_fails(code, error):
    found = CHECKS["run_tests"]({"code": code, "tests": ["half(4) == 2", "half(3) == 1.5"]})
    assert found == error or found.startswith(error)


def test_an_invented_answer_has_little_support():
    def support(answer):
        card = {"question": "Where does ice float?", "answer": answer}
        return CHECKS["support"]({"note": "Ice floats on water.", "card": card})

    assert [*map(support, ["On water.", "Water with much salt.", "It floats."])] == [1, 0.25, 0]


@pytest.mark.parametrize("name", ["plain.yaml", "varied.yaml"])
def test_banking77_scores_with_the_prompt_that_it_trains_on(name):
    folder = ROOT / "benchmarks/banking77"
    output = yaml.safe_load((folder / name).read_text())["output"]
    score = yaml.safe_load((folder / "score.yaml").read_text())
    assert output["system"] == score["system"]
    # The varied job's texts are trimmed already.
    assert output["prompt"] in (score["prompt"], score["prompt"].replace(" | trim", ""))
