"""What gets published names no folder from outside the job's own."""

import json

import pytest

from pipeline.feedback.wording import public_name
from pipeline.job import load_job
from pipeline.outputs.public_job import public_job


@pytest.mark.parametrize("outside", ["../unlisted", "{root}/unlisted", "~/unlisted"])
def test_the_job_in_a_card_has_only_the_names_of_what_is_outside(tmp_path, monkeypatch, outside):
    monkeypatch.setenv("HOME", str(tmp_path))
    outside = outside.format(root=tmp_path)
    (tmp_path / "unlisted").mkdir()
    (tmp_path / "job").mkdir()
    (tmp_path / "unlisted/rules.md").write_text("Be brief.")

    def job(prefix, folder, url):
        model = {"name": f"{prefix}base", "adapter_path": f"{prefix}lora"}
        against = {"path": [f"{prefix}test.jsonl"], "text": "{{ q }}"}
        return {
            "model": model | {"chat_template": f"{prefix}chat.jinja"},
            "input": {"path": [f"{prefix}*.csv", folder, "data/own.csv"]},
            "tables": {"seeds": f"{prefix}seeds.csv"},
            "steps": [
                {"name": "a", "prompt": "/no_think", "schema": f"{prefix}card.json"},
                {"name": "b", "system": f"{prefix}rules.md", "prompt": "Hi"},
                {"name": "c", "model": {"name": f"{prefix}m.gguf", "url": url}, "prompt": "Hi"},
                {"name": "d", "model": {"name": "org/model"}, "tools": [f"{prefix}tools.json"]},
                {"dedup": "{{ a }}", "against": against},
                {"name": "e", "python": f"{prefix.replace('~', '..')}checks.py:run"},
            ],
            "output": {"path": f"{prefix}set.jsonl", "format": "jsonl"},
        }

    file = tmp_path / "job/job.yaml"
    file.write_text(json.dumps(job(f"{outside}/", outside, "http://10.0.0.7/v1")))
    assert public_job(load_job(file)) == job("", "FOLDER", "http://HOST/v1")


@pytest.mark.parametrize("name", ["/a/m", "../a/m", "~/a/m", "~ann/m", "C:\\a\\m", "\\\\a\\b\\m"])
def test_a_public_name_is_the_last_part_of_an_outside_path(name):
    assert public_name(name) == "m"
    assert public_name("org/m") == "org/m"
