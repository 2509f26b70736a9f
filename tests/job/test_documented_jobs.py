"""Every job that the README and the docs show is one that the product accepts."""

import json
import re
import textwrap

import pytest

from pipeline.job import load_job
from pipeline.job.document import Document
from tests.conftest import ROOT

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
    assert load_job(tmp_path / "job.yaml").resolved_steps()
