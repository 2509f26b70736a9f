"""The other commands, on jobs that have a model on a server."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from pipeline import RunError
from pipeline.cli import main
from tests.conftest import ROOT
from tests.servers.mock import completion


@pytest.fixture
def judged(project, server):
    """Two local drafts of each row, and a verdict on each from the server."""
    project.input([f"row {n}" for n in range(10)])
    draft = {"name": "draft", "sampling": {"temperature": 1, "n": 2}}
    judge = {"name": "judge", "prompt": "{{ prompt }} {{ _meta.sample }}: {{ draft }}"}
    project.job(model="./model", steps=[draft, judge | {"model": server.model}])


def test_the_servers_tokens_are_counted_apart(project, server, judged):
    result = project.cli("run", "--json")
    summary = json.loads(result.stdout)
    assert len(project.requests()) == len(server.bodies) == 20
    drafted = sum(meta["draft"]["completion_tokens"] for meta in project.column("_meta"))
    assert (summary["tokens"]["completion"], summary["requests"]["generated"]) == (drafted, 40)
    line = f"{server.host} answered 20 requests: 140 tokens in, 60 out."
    assert line in result.stderr and line in project.cli("status").stdout
    report = " ".join((project.run_folder / "report.html").read_text().split())
    assert f"<td>{server.host} <td>20<td>140<td>60" in report


def test_check_counts_each_hosts_requests_and_makes_none(project, server, other_server):
    project.input(["a", "b", "b"])
    other = other_server.model | {"name": "other"}
    chat = {"name": "chat", "turns": ["{{ x }}", "more"], "model": other}
    project.job(steps=[{"name": "x"}, chat | {"sampling": {"temperature": 1, "n": 2}}])
    assert json.loads(project.cli("check", "--json").stdout)["servers"] == {
        server.host: {"requests": 2, "later": 0},
        other_server.host: {"requests": 12, "later": 12},
    }
    assert not server.bodies and not other_server.bodies
    project.run()
    assert (len(server.bodies), len(other_server.bodies)) == (2, 12)


def test_check_asks_for_an_id_only_where_an_edit_would_sample_again(project, server):
    project.input([{"text": "Alpha"}])
    project.job(prompt="{{ text }}", sampling={"temperature": 1})
    assert "no id" in project.cli("check").output
    project.write("notes/a.md", "Alpha")
    project.job(input="notes")
    said = project.cli("check").output
    assert "is valid" in said and "no id" not in said


SAMPLED = {"name": "a", "prompt": "{{ first }}", "sampling": {"temperature": 1, "n": 3}}


@pytest.mark.parametrize(
    ("steps", "requests"),
    [
        ([SAMPLED, {"vote": "a"}], 10),
        ([SAMPLED, {"collect": "a", "name": "all"}], 10),
        ([{"while": True, "rounds": 2, "steps": [SAMPLED, {"best": "a | length"}]}], 16),
        ([{"while": True, "rounds": 3, "steps": [SAMPLED, {"vote": "a"}]}], 22),
    ],
)
def test_check_follows_splits_as_they_open_and_close(project, server, steps, requests):
    project.input(["a", "b"])
    project.job(steps=[{"name": "first"}, *steps, {"name": "last", "prompt": "{{ first }}!"}])
    checked = json.loads(project.cli("check", "--json").stdout)
    assert checked["servers"][server.host]["requests"] == requests
    assert project.generated(run={"optimize": False}) == requests


def test_preview_estimates_the_servers_share_with_no_request_of_its_own(project, server, judged):
    shown = project.cli("preview", "--rows", "2").stdout
    assert "The rest is about 32 requests" in shown and "once the model is loaded" in shown
    assert f"{server.host} would answer 16 requests: 112 tokens in, 48 out." in shown
    assert "its time is unknown" in project.cli("preview", "--rows", "2").stdout
    assert len(server.bodies) == 4 and project.generated() == 32


def test_a_target_asks_for_no_more_than_it_needs(project, server):
    project.input([str(n) for n in range(200)])
    project.run(target=5)
    assert sorted(server.prompts()) == project.column("prompt") == list("01234")


def test_compare_varies_the_servers_model(project, server):
    server.reply = lambda body: completion(body["model"])
    project.job(steps=[{}, {"keep": "response == 'large'"}])
    result = project.cli("compare", "--vary=model.name=small", "--vary=model.name=large", "--json")
    variants = json.loads(result.stdout)["variants"]
    assert [each["yield"] for each in variants] == [0, 1]
    assert project.generated(model=server.model | {"name": "large"}) == 0


def test_a_job_with_only_server_steps_loads_no_mlx(project, server):
    script = """
import sys
from pipeline.cli import main
for command in "check", "preview", "run", "status", "export", "report":
    assert not main([command, sys.argv[1]], standalone_mode=False)
assert not {"mlx", "pipeline.engine", "pipeline.workers.supervisor"} & sys.modules.keys()
"""
    project.input(list("abcdef"))
    subprocess.run([sys.executable, "-c", script, project.file], cwd=ROOT, check=True)
    assert len(project.rows()) == 6


def test_a_schedule_does_not_keep_the_key(project, server, monkeypatch):
    monkeypatch.setenv("PIPELINE_JUDGE", "sk-test")  # a name that schedules would keep
    project.job(model=server.model | {"key_env": "PIPELINE_JUDGE"})
    arguments = ["schedule", "add", str(project.file), "--at=23:00", "--print", "--scheduler=cron"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0 and "PIPELINE_JUDGE is not saved" in result.stderr
    assert "sk-test" not in result.output


def test_a_local_clusters_workers_do_not_inherit_the_key(project, server, monkeypatch):
    environments = []

    def refuse(arguments, env, **_):
        environments.append(env)
        raise RunError("no process is started")

    monkeypatch.setenv("A_KEY", "sk-test")
    monkeypatch.setattr(
        "pipeline.system.children.subprocess",
        SimpleNamespace(**vars(subprocess) | {"Popen": refuse}),
    )
    judge = {"name": "judge", "model": server.model | {"key_env": "A_KEY"}}
    with pytest.raises(RunError, match="no process is started"):
        project.run(model="./model", steps=[{"name": "a"}, judge], run={"cluster": {"workers": 1}})
    assert "PATH" in environments[0] and "A_KEY" not in environments[0]
