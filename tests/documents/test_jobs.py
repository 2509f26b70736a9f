"""Documents in folders and in whole jobs: what is read, and what is extracted only once."""

import os
import shlex
import sys
import time
from contextlib import closing
from itertools import chain

import psutil
import pytest

from pipeline.documents import child
from pipeline.documents.extractions import Extractions
from pipeline.documents.parts import Page, Rejected, Task
from pipeline.documents.readers import web
from pipeline.feedback.errors import JobError
from pipeline.inputs import Guesses, read_table
from tests.documents.samples import SCAN, pdf, saved, workbook
from tests.inputs.helpers import source


@pytest.fixture
def library(project):
    project.write("docs/a.html", "<p>Alpha")
    (project.folder / "docs/b.pdf").write_bytes(pdf("One.", "Two."))
    project.job(input={"path": "docs", "pages": True}, prompt="{{ text }}")
    return project


def test_a_job_runs_with_a_real_worker_which_then_ends(library):
    (library.folder / "docs/c.pdf").write_bytes(pdf(SCAN))
    library.write("docs/d.md", "Notes")
    library.run(steps=[{"name": "text", "chunk": "text"}], prompt=None)
    assert [(row["path"], row["page"], row["text"]) for row in library.rows()] == [
        ("a.html", None, "Alpha"),
        ("b.pdf", 1, "One."),
        ("b.pdf", 2, "Two."),
        ("d.md", None, "Notes"),
    ]
    assert "scanned" in str(library.rejected())
    assert not [p for p in psutil.Process().children() if "documents.child" in str(p.cmdline())]


def test_only_new_content_is_extracted_whatever_a_newer_library_would_say(
    library, extracted, monkeypatch
):
    library.write("docs/c.pdf", "damaged")
    assert library.generated() == 3
    monkeypatch.setattr(web, "read", lambda task: iter([Page(None, "Newer")]))
    (library.folder / "docs/a.html").rename(library.folder / "docs/moved.html")
    library.write("docs/new.html", "<p>Beta")
    library.run(prompt="Say {{ text }}")
    assert library.column("text") == ["One.", "Two.", "Alpha", "Newer"]
    assert library.cli("export").exit_code == 0 and library.status()["rows"]["kept"] == 4
    assert extracted == ["a.html", "b.pdf", "c.pdf", "new.html"]
    library.run(retry_failed=True)
    assert extracted[4:] == ["c.pdf"]


def test_a_command_that_only_reads_stores_no_extraction(library, extracted):
    library.status()
    assert extracted and not library.run_folder.exists()


def test_a_table_for_templates_may_be_a_workbook(project, extracted):
    (project.folder / "ports.xlsx").write_bytes(saved(workbook(Data=[["port"], ["Aster"]]).save))
    project.input(["x"])
    project.run(tables={"ports": "ports.xlsx"}, prompt="{{ ports[0].port }}")
    assert project.generated() == 0
    assert project.prompts() == ["Aster"] and extracted == ["ports.xlsx"]


def test_a_file_that_ran_out_of_time_is_tried_again_only_with_more(tmp_path):
    (tmp_path / "a.html").write_text("<p>Alpha")
    task, ticks = Task(tmp_path / "a.html", "web"), []
    stored = Extractions(tmp_path / "stored", writable=True, tick=ticks.append)
    with stored.one_pass(3):
        for _ in range(2):
            with pytest.raises(Rejected, match="time limit"):
                stored.parts(task, timeout=1e-6)
        assert [str(each) for each in ticks[-2:]] == [
            f"Extracting file {n} of 3: a.html" for n in (1, 2)
        ]
        assert list(stored.parts(task, timeout=60)) == [Page(None, "Alpha")]


def test_time_for_which_the_run_stood_still_is_not_an_extractions(tmp_path):
    (tmp_path / "a.html").write_text("<p>Alpha")
    task = Task(tmp_path / "a.html", "web")
    with closing(child.ReaderProcess()) as process:
        list(process.read(task, timeout=60))  # the imports
        batches = process.read(task, timeout=2)
        parts = next(batches)
        time.sleep(2.1)
        parts += chain.from_iterable(batches)
    assert parts == [Page(None, "Alpha")]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os.abort()", "crashed the library"),
        ("import os; os.kill(os.getpid(), 9)", "ended from outside"),
        ("import time; held = b'x' * 2**27; time.sleep(60)", "limit of 100 MB"),
    ],
)
def test_a_library_that_crashes_or_swells_rejects_its_file(tmp_path, monkeypatch, code, cause):
    (tmp_path / "markdownify.py").write_text(code)
    (tmp_path / "a.html").write_text("<p>Alpha")
    (tmp_path / "b.pdf").write_bytes(pdf("Sound."))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(child, "MAX_MEMORY", 100 * 2**20)
    bad, good = source(tmp_path, path=tmp_path).rows()
    assert cause in bad.error and good.columns["text"] == "Sound."


def test_an_interrupted_extraction_stores_nothing(tmp_path):
    def interrupt(progress):
        if os.listdir(tmp_path) != ["a.html"]:  # noqa: PTH208
            raise KeyboardInterrupt

    (tmp_path / "a.html").write_text("<p>Alpha")
    stored = Extractions(tmp_path / "stored", writable=True, tick=interrupt)
    with pytest.raises(KeyboardInterrupt):
        stored.parts(Task(tmp_path / "a.html", "web"), timeout=60)
    assert not list((tmp_path / "stored").iterdir())


def test_a_folder_is_read_whole_but_for_a_card_and_a_saved_pages_frames(tmp_path, extracted):
    def files():
        return [row.file for row in source(tmp_path, path=tmp_path).rows()]

    (tmp_path / "README.md").write_text("Notes")
    (tmp_path / "c.csv").write_text("n\n1")
    assert files() == ["c.csv"]
    (tmp_path / "a_files").mkdir()
    for name in "a.html", "a_files/advert.html":
        (tmp_path / name).write_text("<p>Alpha")
    (tmp_path / "b.xlsx").write_bytes(saved(workbook(Data=[["n"], [2]]).save))
    assert files() == ["README.md", "a.html", "b.xlsx", "c.csv"]
    assert len(read_table(tmp_path, Guesses())) == 4


def test_a_missing_extra_gives_its_command(library, extracted, monkeypatch):
    with monkeypatch.context() as base_install:
        base_install.setitem(sys.modules, "pypdfium2", None)
        base_install.delitem(sys.modules, "pipeline.documents.readers.pdf", raising=False)
        with pytest.raises(JobError, match=r"b\.pdf needs the `documents` extra") as raised:
            library.run()
        command = shlex.split(str(raised.value).partition("Run: ")[2])
        assert sys.executable in command and "install" in command
        assert command[-1].endswith("[documents]")
        library.write("docs/c.md", "Notes")
        assert shlex.join(command) in library.cli("run").stderr
    assert library.generated() == 4


def test_a_rejected_file_is_named_without_a_line(project):
    project.write("docs/a.html", "<p>Sound")
    project.write("docs/b.pdf", "damaged")
    project.job(input="docs", steps=[{"keep": "true"}])
    assert "first seen at docs/b.pdf, at input" in project.cli("run").output
