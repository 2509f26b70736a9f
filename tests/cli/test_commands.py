import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import pipeline
from pipeline.cli import COMMANDS, main
from pipeline.cli.progress import progress
from pipeline.cli.terminal import say
from pipeline.feedback.summary import new_summary


def invoke(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_help_lists_every_command_and_imports_nothing_heavy():
    code = (
        "import sys; from pipeline.cli import main; main(['--help'], standalone_mode=False);"
        "print({'pydantic', 'numpy', 'pyarrow', 'mlx', 'rich', 'jinja2'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert all(f"\n  {name} " in result.stdout for name in COMMANDS)
    assert result.stdout.endswith("set()\n")


def test_version_and_completion():
    assert invoke("--version").stdout == f"pipeline {pipeline.__version__}\n"
    assert "_PIPELINE_COMPLETE=zsh_complete" in invoke("completion", "zsh").stdout


def test_init_writes_a_job_that_runs_and_overwrites_nothing(project):
    assert invoke("init", str(project.folder)).exit_code == 0
    assert project.cli("run", "--set", "model=./model").exit_code == 0
    assert len(project.rows("out/answers.jsonl")) == 8
    project.file.write_text("mine")
    assert invoke("init", str(project.folder)).exit_code == 2
    assert project.file.read_text() == "mine"


def test_json_is_alone_on_stdout(project):
    project.write("m.py", "import os\ndef f(row):\n    print('a')\n    os.system('echo b')\n")
    project.input(["a", "b", "c"])
    project.job(steps=[{}, {"python": "m:f", "name": "f"}])
    stdout, stderr = project.start("--json", "--limit", "2").communicate(timeout=60)
    assert json.loads(stdout)["rows"] == {"kept": 2, "filtered": 0, "failed": 0, "pending": 0}
    assert "Dataset:" in stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "input=nowhere.jsonl"], "nowhere.jsonl"),
        (["--set", "sampling.temprature=1"], "did you mean"),
        (["--until", "noon"], "--until: expected a time"),
        (["--for", "6"], "--for: expected a duration"),
        (["--set", "output=theirs.jsonl"], "did not write"),
    ],
)
def test_a_wrong_command_line_exits_2(project, arguments, message):
    project.input(["a"])
    project.write("theirs.jsonl", "precious")
    project.job()
    result = project.cli("run", "--json", "--fresh", *arguments)
    assert result.exit_code == 2 and message in result.stderr
    assert json.loads(result.stdout)["state"] == "failed" and not project.log.exists()
    assert (project.folder / "theirs.jsonl").read_text() == "precious"


def test_quiet_prints_nothing(project):
    project.input(["a"])
    project.job()
    assert project.cli("run", "--quiet").output == ""


@pytest.mark.parametrize("command", ["run", "preview", "check"])
def test_escape_codes_never_reach_the_terminal(project, counted_words, command):
    project.input(["\x1b]0;title\x07", {"\x1b[2J": "\x9b"}])
    project.job()
    output = project.cli(command, color=True).output.replace("\x1b[0m", "")
    assert "\\x1b[2J" in output
    assert not any(code in output for code in ("\x1b[2J", "\x1b]", "\x07", "\x9b"))


@pytest.mark.parametrize("arguments", [["run", "a", "\x1b[2J"], ["run", "--\x1b[2J"], ["\x1b[2J"]])
def test_nor_do_those_in_a_wrong_command_line(arguments):
    result = CliRunner().invoke(main, arguments, color=True)
    assert result.exit_code == 2 and "[2J" in result.output and "\x1b" not in result.output


@pytest.mark.parametrize("command", ["run", "preview", "check"])
def test_a_guess_at_the_header_is_told_even_if_it_makes_the_job_wrong(
    project, counted_words, command
):
    project.write("in.csv", "text,,\nhello,x,y\nbye,z,w\n")
    project.input(["a"])
    for keys in (
        {"input": "in.csv", "prompt": "{{ text }}"},
        {},  # again, with the index that the first attempt left
        {"input": {"path": "in.csv", "id": "text"}},
        {"input": "in.jsonl", "tables": {"t": "in.csv"}},
    ):
        project.job(**keys)
        result = project.cli(command)
        assert result.exit_code == 2 and "in.csv:2: taken as the header" in result.stderr


def test_the_time_left_leaves_out_the_wait_for_the_first_batch(monkeypatch):
    shown, summary = [], new_summary("running")
    monkeypatch.setattr(
        "pipeline.cli.progress._Lines._show", lambda _, text, __: shown.append(text)
    )
    with progress() as watcher:
        for seconds, done in [(0, 0), (50, 0), (100, 2), (101, 9), (160, 32)]:
            summary["rows"] |= {"kept": done, "pending": 62 - done}
            summary["seconds"]["generate"], summary["requests"]["generated"] = seconds, seconds
            watcher.progress(summary)
    assert [line.partition("about ")[2] for line in shown] == [""] * 4 + ["60 s left"]


def test_no_color(monkeypatch):
    styled = []
    monkeypatch.setattr("click.echo", lambda text, stream: styled.append("\x1b" in text))
    for value in ("", "1"):
        monkeypatch.setenv("NO_COLOR", value)
        say("text", color="red")
    assert styled == [True, False]


@pytest.fixture
def counted_words(monkeypatch):
    """The fake model has no tokenizer, so `check` counts words, of which ten fit."""

    def measure(requests):
        counts = (len(request.messages[-1]["content"].split()) for request in requests)
        return (count if count <= 10 else "too long" for count in counts)

    dry_run = SimpleNamespace(DryRun=lambda warn: SimpleNamespace(requests=measure))
    monkeypatch.setitem(sys.modules, "pipeline.engine.dry_run", dry_run)


def test_check_says_what_a_run_would_do_and_writes_nothing(project, counted_words):
    project.input(["a", "b c"])
    project.job()
    assert "reuse 0 answers and generate 2." in project.cli("check").stdout
    assert not (project.folder / "out").exists() and not project.log.exists()
    project.run()
    project.input(["a", "b c", "new", "word " * 11])
    result = project.cli("check")
    assert result.exit_code == 0 and "reuse 2 answers and generate 1." in result.stdout
    assert "in.jsonl:4, at response: too long" in result.stdout
    project.input(["word " * 11] * 30)
    assert project.cli("check").exit_code == 1


def test_preview_shows_rows_that_the_run_reuses(project, monkeypatch):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.001")
    project.input([f"{n} [[say answer {n}]]" for n in range(100)])
    project.job(steps=[{}, {"name": "judge", "prompt": "Judge {{ response }}."}])
    shown = project.cli("preview", "--rows", "3").stdout
    assert "response: answer 2" in shown and "answer 3" not in shown
    assert "about 194 requests" in shown and not (project.folder / "out" / "rows.jsonl").exists()
    assert project.run()["requests"] == {"generated": 194, "reused": 6}
    assert "Nothing else is left" in project.cli("preview").stdout


def test_check_says_what_will_be_skipped(project, counted_words):
    project.input([{"doc": "Text", "lang": "en"}])
    steps = [
        {"name": "draft", "prompt": "{{ doc }} Ask.", "sampling": {"temperature": 1, "n": 5}},
        {"vote": "draft"},
        {"name": "answer", "prompt": "{{doc}} {{ draft }}"},
        {"keep": "lang == 'en' and answer | length < 99"},
        {"cap": 2, "by": "lang"},
    ]
    project.job(steps=steps)
    assert json.loads(project.cli("check", "--json").stdout)["skips"] == [
        "keep: a row that fails its test of lang is dropped before draft and answer.",
        "keep: answer stops as soon as its answer is too long.",
        "cap: once a value of lang has 2, its later rows are dropped before draft and answer.",
        "vote: once the first members of a group have settled it, "
        "the others are dropped before draft.",
        "answer: the row's text that draft begins with is not read again.",
    ]
    assert "generate up to 5," in project.cli("check").stdout
    assert "skip" not in project.cli("check", "--set", "run.optimize=false").stdout.split()


SAMPLES = {"sampling": {"temperature": 1, "n": 16}}


@pytest.mark.parametrize(
    ("steps", "keys"),
    [
        ([{}, {"keep": "n % 5 == 4"}], {}),
        ([{}, {"name": "judge", "prompt": "{{ response }}"}, {"cap": 20, "by": "n % 4"}], {}),
        ([SAMPLES, {"keep": "response | length % 4"}, {"cap": 2, "by": "n"}], {}),
        ([SAMPLES, {"vote": "response | length % 8 > 0"}], {}),
        ([{}], {"target": {"rows": 30, "by": "n % 3"}}),
    ],
)
def test_preview_skips_nothing_but_its_estimate_does(project, steps, keys):
    project.input([{"prompt": f"Row {n}", "n": n} for n in range(300)])
    project.job(steps=steps, **keys)
    shown = json.loads(project.cli("preview", "--json", "--rows", "16").stdout)
    assert all("response" in each["row"] for each in shown["rejected"])
    assert shown["estimate"]["requests"] == pytest.approx(project.generated(), rel=0.25)


def test_preview_tells_pieces_apart_and_shows_their_row_once(project):
    project.input([{"id": "a", "words": ["x", "y"]}, {"id": "b", "words": ["x", "y"]}])
    project.job(steps=[{"explode": "words", "name": "word"}, {"prompt": "{{ word }}"}])
    shown = project.cli("preview").stdout
    assert "in.jsonl:2, id b/1: kept" in shown
    assert (shown.count("  words: "), shown.count("  word: ")) == (2, 4)


def test_status_counts_the_job_as_it_is_now(project, monkeypatch):
    monkeypatch.setattr("pipeline.commands.status.RECOUNT_SECONDS", 60)
    project.input(["a", "b", "c"])
    project.job(sampling={"temperature": 1, "n": 2})
    assert project.status()["rows"]["pending"] == 6 and not (project.folder / "out").exists()
    project.cli("run", "--limit", "1")
    found = project.status()
    assert (found["state"], found["rows"]["kept"], found["rows"]["pending"]) == ("stopped", 2, 4)
    summary = project.run()
    assert project.status() == summary
    monkeypatch.setattr("pipeline.commands.status.RECOUNT_SECONDS", -1)
    project.job(target=1)
    assert "not what was last run" in project.cli("status").stdout


def test_export_follows_an_edit_with_no_model(project):
    project.input(["a", "b"])
    project.job(steps=[{}])
    assert project.cli("export").exit_code == 1
    project.run()
    project.input(["new", "a", "b"])
    project.write("m.py", "def upper(row):\n    return row['prompt'].upper()\n")
    project.job(steps=[{}, {"python": "m:upper", "name": "up"}, {"keep": "up != 'A'"}])
    assert "1 row kept, 1 filtered, 1 pending" in project.cli("export").stdout
    assert project.column("up") == ["B"] and len(project.requests()) == 2


def shout(row):
    return row["response"].upper()


def test_a_job_made_in_python(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    steps = [{"prompt": "[[say {{ word }}]]"}, {"python": shout, "name": "loud"}]
    grid = {"grid": {"word": ["a", "b"]}}
    job = pipeline.Job(model="model", input=grid, steps=steps, output="out/rows.jsonl")
    assert pipeline.run(job)["state"] == "complete" and project.column("loud") == ["A", "B"]
