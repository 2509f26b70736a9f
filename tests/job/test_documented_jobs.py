"""Every job that the README and the docs show loads, and its steps compile with no warning."""

import json
import re
import shutil
import textwrap

import pytest

from pipeline import store
from pipeline.job import load_job
from pipeline.job.document import Document
from pipeline.records import Model
from pipeline.steps.base import Context
from pipeline.steps.lint import lint
from pipeline.steps.plan import Plan
from tests.conftest import ROOT
from tests.fakes import inspect

BASE = {"model": "org/name", "input": "in.jsonl", "output": "out.jsonl"}
BLOCKS = {
    f"{page.name}-{number}": textwrap.dedent(block)
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_documented_job_is_valid(name, tmp_path):
    shown = Document(BLOCKS[name], name).value
    keys = {"steps": shown} if isinstance(shown, list) else shown
    missing = "".join(f"{key}: {json.dumps(BASE[key])}\n" for key in BASE.keys() - keys.keys())
    heading = "steps:\n" if isinstance(shown, list) else ""
    (tmp_path / "job.yaml").write_text(missing + heading + BLOCKS[name], "utf-8")
    shutil.copy(ROOT / "jobs/harbour.py", tmp_path)
    job, warnings = load_job(tmp_path / "job.yaml"), []
    (tmp_path / "gsm8k_test.jsonl").write_text('{"question": "What is 1 + 1?"}')
    with store.scratch() as index:
        context = Context(
            job, lambda spec: Model(spec.name), inspect, index, index.answers, warnings.append
        )
        lint(dict.fromkeys(Plan(context).steps, ()), [])
    assert warnings == []
