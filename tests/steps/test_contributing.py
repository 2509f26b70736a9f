"""The step that CONTRIBUTING.md shows works, as one file and one line."""

import re

import pytest

import pipeline
from pipeline.cli.starting import job_schema
from pipeline.job.steps import KINDS
from tests.conftest import ROOT


def test_a_new_step_is_one_file_and_one_line(project, monkeypatch):
    source = re.search(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)[1]
    project.write("opening.py", source)
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setitem(KINDS, "opening", "opening:Opening")

    project.input(["a b c", " ", "skip"])
    step = {"name": "start", "opening": "{{ prompt }}", "when": "prompt != 'skip'"}
    project.run(steps=[step | {"words": 2}])
    assert project.column("start") == ["a b", None]
    assert [row["reason"] for row in project.rejected()] == ["it has no words"]
    assert "OpeningSpec" in job_schema()
    with pytest.raises(pipeline.JobError, match="did you mean words"):
        project.run(steps=[step | {"word": 2}])
