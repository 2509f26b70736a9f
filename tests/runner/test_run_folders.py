"""A job's answers follow its output, and no job spoils another's."""

import errno
import json
import random
import shutil
from pathlib import Path

import pytest

import pipeline
from pipeline import JobError, RunError, store
from pipeline.job import load_job
from pipeline.records import keys
from pipeline.runner import claims, run_folder
from tests import fakes
from tests.outputs.helpers import contents

OUTPUTS = ["out/rows.jsonl", "out/b.jsonl", "out/b", "deep/er/c.parquet", "d.jsonl"]


@pytest.fixture
def done(project):
    project.input(["a", "b", "c"])
    assert project.generated() == 3
    return project


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


def generated(job, **flags):
    return pipeline.run(job, **flags)["requests"]["generated"]


def job_file(project, name, **keys):
    project.write(name, json.dumps(project.keys | keys))
    return project.folder / name


def checkpoints(folder):
    return [path.parent.name for path in sorted(folder.glob("**/*.run/checkpoint.sqlite"))]


def as_released(folder, job, output):
    (folder / "job.json").write_text(json.dumps({"job": job, "output": output}))
    written = json.loads((folder / "written.json").read_text())
    del written["outputs"][output][0]["authors"]
    (folder / "written.json").write_text(json.dumps(written))


def test_no_sequence_of_outputs_and_edits_generates_an_answer_twice(done):
    seen, draw = {None}, random.Random(0)
    for _ in range(8):
        system = draw.choice([None, "One.", "Two."])
        wanted = 0 if system in seen else 3
        assert done.generated(output=draw.choice(OUTPUTS), system=system) == wanted
        seen.add(system)
        usual = load_job(done.file).output.run_folder
        assert checkpoints(done.folder) == [usual.name] and (usual / "report.html").exists()
    assert (done.run_folder / "rejected.jsonl").exists() and not list(done.folder.rglob("*.kept"))


def test_a_redo_stays_in_force_on_going_back(done):
    done.write("tools.py", "import uuid\ndef step(row):\n    return uuid.uuid4().hex")
    done.run(steps=[{"name": "v", "python": "tools:step"}])
    first = done.column("v")
    done.job(output="out/b.jsonl")
    pipeline.run(done.file, redo="v")
    done.run(output="out/rows.jsonl")
    assert done.column("v") == [row["v"] for row in done.rows("out/b.jsonl")] != first


def test_every_command_sees_the_answers_and_none_that_reads_writes(done):
    def files():
        found = contents(done.folder)
        return {name: found[name] for name in found if not name.endswith(("-wal", "-shm"))}

    done.job(output="new/b.jsonl")
    before = files()
    assert done.status()["rows"]["kept"] == 3 and done.cli("check").exit_code == 0
    assert files() == before
    assert "uses 0 of" in done.cli("prune", "--dry-run").stdout
    assert done.cli("export").exit_code == 0 and len(done.rows("new/b.jsonl")) == 3
    assert (done.folder / "new/b.run/rejected.jsonl").exists()
    assert checkpoints(done.folder) == ["rows.run"]
    assert done.cli("preview").exit_code == 0 and len(done.requests()) == 3


@pytest.mark.parametrize("released", [False, True])
def test_a_copied_project_uses_its_own_folder(project, tmp_path_factory, new_machine, released):
    project.input(["a", "b"])
    keys = {"model": "../model", "input": "../in.jsonl"}
    generated(job_file(project, "jobs/job.yaml", **keys, output="../out/1/rows.jsonl"))
    if released:
        as_released(project.folder / "out/1/rows.run", "../../jobs/job.yaml", "rows.jsonl")
    job_file(project, "jobs/job.yaml", **keys, output="final.jsonl")
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("copy") / "project")
    new_machine()
    assert generated(copy / "jobs/job.yaml") == 0
    assert (checkpoints(project.folder), checkpoints(copy)) == (["rows.run"], ["final.run"])


def test_a_folder_far_from_the_project_is_found_even_on_another_disk(
    done, tmp_path_factory, monkeypatch
):
    def rename(old, new):
        if old.name == store.CHECKPOINT:
            raise OSError(errno.EXDEV, "another disk")
        return old.replace(new)

    monkeypatch.setattr(Path, "rename", rename)
    monkeypatch.setattr(run_folder, "_roots", lambda job: {})
    assert done.generated(output=str(tmp_path_factory.mktemp("far") / "x.jsonl"), system="X") == 3
    shutil.rmtree(done.folder / "out")
    assert done.generated(output="y.jsonl") == 0


@pytest.mark.parametrize("with_folder", [False, True])
def test_the_user_may_move_the_dataset_to_its_new_path(done, with_folder):
    (done.folder / "out/rows.jsonl").rename(done.folder / "out/b.jsonl")
    if with_folder:
        done.run_folder.rename(done.folder / "out/b.run")
    done.job(output="out/b.jsonl")
    assert done.cli("check").exit_code == 0 and done.generated() == 0
    done.write("out/mine.jsonl", '{"n": 1}\n')
    with pytest.raises(JobError, match="did not write it"):
        done.run(output="out/mine.jsonl")


@pytest.mark.parametrize("back_to", ["out/rows.jsonl", "out/b.jsonl"])
def test_deleting_a_trial_output_loses_no_answer(done, back_to):
    assert done.generated(output="trial/t.jsonl", system="Trial.") == 3
    shutil.rmtree(done.folder / "trial")
    assert done.generated(output=back_to, system=None) == done.generated(system="Trial.") == 0


def test_what_a_killed_run_left_in_the_log_moves_too(done, tmp_path_factory):
    with store.writing(done.run_folder) as checkpoint:
        checkpoint.answers.put("k", {"n": 1})
        checkpoint.commit()
        killed = shutil.copytree(done.folder, tmp_path_factory.mktemp("killed") / "project")
    with claims.claimed(load_job(killed / "job.yaml", ["output=b.jsonl"])) as folder:
        for each in (folder, killed / "out/rows.run/moved"):
            with store.reading(each) as checkpoint:
                assert checkpoint.answers.get("k") == {"n": 1}


def test_a_damaged_checkpoint_is_salvaged_where_it_arrives(done):
    with (done.run_folder / store.CHECKPOINT).open("r+b") as file:
        file.write(bytes(16))
    assert done.generated(output="b.jsonl") == 0


def test_a_checkpoint_in_use_is_copied_and_each_output_then_keeps_its_own(done):
    with claims.claimed(load_job(done.file)):
        assert done.generated(output="out/b.jsonl") == 0
        assert done.generated(system="B.") == 3
    assert checkpoints(done.folder) == ["b.run", "rows.run"]
    assert done.generated(output="out/c.jsonl") == 0
    assert done.generated(output="out/rows.jsonl", system=None) == 0
    assert done.generated(output="out/b.jsonl") == done.generated(system="B.") == 0


def test_jobs_made_in_python_find_their_folders(project, monkeypatch, new_machine):
    def job(output, **more):
        return pipeline.Job(model="./model", input="in.jsonl", output=output, **more)

    def cell(output):
        rows = [{"prompt": "x"}]
        result = pipeline.generate(rows, model="./model", output=output, quiet=True)
        return result.summary["requests"]["generated"]

    monkeypatch.chdir(project.folder)
    project.input(["a", "b"])
    assert [generated(job(each)) for each in ("a.jsonl", "out/b")] == [2, 0]
    assert generated(job("a.jsonl", system="S.")) == 2
    assert generated(job("out/b")) == generated(job("a.jsonl", system="S.")) == 0
    assert [cell(each) for each in ("g.jsonl", "out/h.jsonl")] == [1, 0]
    pipeline.unload()

    released = job("a.jsonl", system="S.")
    described = released.model_dump(exclude={"output", "run"}, exclude_unset=True, warnings=False)
    as_released(project.folder / "a.run", keys.digest(repr(described)), "a.jsonl")
    new_machine()
    assert generated(job("z/z.jsonl", system="S.")) == 0


def test_a_job_leaves_the_folder_of_another_alone(done):
    assert generated(job_file(done, "other.yaml", output="out/other.jsonl")) == 3
    assert checkpoints(done.folder) == ["other.run", "rows.run"]


def test_a_job_that_is_given_anothers_output_keeps_its_answers_and_so_does_the_other(done):
    assert generated(job_file(done, "other.yaml", output="out/other.jsonl", system="O.")) == 3
    first = done.rows()
    assert generated(job_file(done, "other.yaml", system="O.")) == 0
    assert done.rows("out/rows.kept/rows-1.jsonl") == first
    assert done.generated() == generated(done.folder / "other.yaml") == 0


@pytest.mark.parametrize(("released", "before"), [(False, ""), (False, "run"), (True, "preview")])
def test_a_second_job_file_keeps_the_dataset_of_the_first(done, released, before):
    if released:
        as_released(done.run_folder, "../job.yaml", "rows.jsonl")
    first = done.rows()
    done.file = job_file(done, "second.yaml")
    if before:
        assert done.cli(before).exit_code == 0
    done.job(prompt="Second {{ prompt }}")
    assert "was written by" in done.cli("run").stderr
    done.run(prompt="Third {{ prompt }}")
    assert [done.rows(path) for path in done.folder.glob("out/rows.kept/*")] == [first]


def test_a_renamed_job_file_is_the_same_job(done):
    done.file = done.file.rename(done.folder / "renamed.yaml")
    assert done.generated(output="out/b.jsonl") == 0
    done.file = done.file.rename(done.folder / "again.yaml")
    done.run(prompt="Edited {{ prompt }}")
    assert not list(done.folder.rglob("*.kept"))
    assert "uses 3 of" in done.cli("prune", "--yes").stdout


def test_shared_answers_are_not_pruned_until_one_job_has_left(done):
    first = done.file
    done.file = job_file(done, "second.yaml", system="Second.")
    for _ in range(2):
        refused = done.cli("prune", "--yes", "--force")
        assert refused.exit_code == 2 and "job.yaml keeps its answers" in refused.stderr
        generated(done.file)
    assert done.generated(system="Second.", output="out/second.jsonl") == 0
    assert "uses 3 of" in done.cli("prune", "--yes").stdout
    done.file = first
    assert generated(first) == 0 and "uses 3 of" in done.cli("prune", "--yes").stdout


def during_the_run(project, monkeypatch, action):
    """Once, when the engine has answered some of the 40 rows."""
    poll, polls = fakes.FakeEngine.step, []

    def step(engine):
        polls.append(None)
        if len(polls) == 3:
            action()
        return poll(engine)

    project.input([f"row {n}" for n in range(40)])
    project.job(run={"batch_size": 2})
    monkeypatch.setattr(fakes.FakeEngine, "step", step)
    monkeypatch.setattr("pipeline.runner.session.COMMIT_SECONDS", 0)


MISHAPS = {
    "out deleted": lambda folder: shutil.rmtree(folder.parent),
    "folder deleted": shutil.rmtree,
    "folder moved": lambda folder: folder.rename(folder.with_name("elsewhere")),
    "checkpoint deleted": lambda folder: (folder / store.CHECKPOINT).unlink(),
    "log deleted": lambda folder: (folder / f"{store.CHECKPOINT}-wal").unlink(),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_run_saves_the_answers_of_a_folder_that_is_gone(done, monkeypatch, mishap):
    during_the_run(done, monkeypatch, lambda: MISHAPS[mishap](done.run_folder))
    with pytest.raises(RunError, match="answers were saved there again"):
        done.run()
    summary = done.run()
    assert summary["rows"]["kept"] == 40 and summary["requests"]["reused"]
    done.input(["a", "b", "c"])
    assert done.generated() == 0


@pytest.mark.parametrize(
    "command", ["preview --rows 40", "compare --vary system=A --vary system=B"]
)
def test_so_do_the_other_commands_that_generate(project, monkeypatch, command):
    during_the_run(project, monkeypatch, lambda: shutil.rmtree(project.run_folder))
    result = project.cli(*command.split())
    assert result.exit_code == 1 and "were saved there again" in result.stderr
    with store.reading(project.run_folder) as checkpoint:
        assert len(checkpoint.answers)


def test_a_checkpoint_that_took_the_place_of_the_open_one_is_left_alone(project, monkeypatch):
    def replace():
        shutil.rmtree(project.run_folder)
        project.write("out/rows.run/checkpoint.sqlite", "another")

    during_the_run(project, monkeypatch, replace)
    with pytest.raises(RunError, match=r"saved as .*checkpoint\.rescued-"):
        project.run()
    assert (project.run_folder / store.CHECKPOINT).read_text() == "another"
    (rescued,) = project.run_folder.glob("*.rescued-*.sqlite")
    rescued.replace(project.run_folder / store.CHECKPOINT)
    assert project.run()["requests"]["reused"]


def test_answers_that_cannot_be_saved_are_called_lost(project, monkeypatch):
    def block():
        shutil.rmtree(project.folder / "out")
        project.write("out", "a file")

    during_the_run(project, monkeypatch, block)
    with pytest.raises(RunError, match="they are lost") as raised:
        project.run()
    assert "safe" not in str(raised.value)


def test_a_call_saves_the_answers_of_a_cache_that_is_deleted(project, monkeypatch):
    def cell():
        rows = [{"prompt": f"row {n}"} for n in range(40)]
        model = project.folder / "model"
        return pipeline.generate(rows, model=model, run={"batch_size": 2}, quiet=True)

    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    during_the_run(project, monkeypatch, lambda: shutil.rmtree(project.folder / "cache"))
    with pytest.raises(RunError, match="saved there again"):
        cell()
    assert cell().summary["requests"]["reused"]
    pipeline.unload()


def reading(key, path):
    if key == "against":
        against = {"path": path, "text": "{{ prompt | default('x') }}"}
        return {"steps": [{"dedup": "{{ prompt }}", "against": against}]}
    return {"tables": {"t": path}} if key == "tables" else {"input": path}


@pytest.mark.parametrize("key", ["input", "against", "tables"])
def test_a_job_reads_nothing_that_it_writes(done, key):
    done.input(["kept"], "out/rows.kept/rows-1.jsonl")
    (done.folder / "links").mkdir()
    (done.folder / "links/x.jsonl").symlink_to("../out/rows.run/rejected.jsonl")
    for path in ("out", "out/*.jsonl", "out/rows.jsonl", "out/rows.kept", "out/rows.run", "links"):
        done.job(**reading(key, path))
        commands = ("run", "check", "export", "preview", "prune") if path == "out" else ("run",)
        for command in commands:
            result = done.cli(command)
            assert result.exit_code == 2 and "would be read as input" in result.stderr, path
    done.job(**reading(key, "out/rows.kept/rows-1.jsonl"))
    assert done.cli("export").exit_code == 0


def test_a_call_reads_nothing_that_it_writes(project):
    project.input(["held out"], "out/test.jsonl")
    keys = reading("against", project.folder / "out")
    with pytest.raises(JobError, match=r"`steps\.0\.against` does not reach"):
        pipeline.generate([{"prompt": "a"}], output=project.folder / "out/o.jsonl", **keys)


def test_a_file_of_the_users_own_in_the_output_folder_may_be_named(project):
    project.input(["a", "b"])
    project.input(["a"], "out/d/test.jsonl")
    for _ in range(2):
        assert (
            project.run(output="out/d", **reading("against", "out/d/test.jsonl"))["rows"]["kept"]
            == 1
        )
    with pytest.raises(JobError, match="would be read as input"):
        project.run(**reading("against", "out/d/train.jsonl"))
