"""A corrected reader reaches a job that has started, which pays only for the text that changed."""

import sqlite3
from contextlib import closing

import pytest

from pipeline.documents import child, formats
from pipeline.documents.parts import Page, Rejected, SheetRow
from tests.documents.samples import pdf, saved, word, workbook

WRONG, RIGHT, FOUND = "The mass is 106 g.", "The mass is 10^6 g.", "A paragraph was lost."
A = [
    "The first is sound.",
    WRONG,
    *(f"The {each} is awake." for each in ("owl", "elk", "owl", "bat")),
]
B = [f"The {each} is asleep." for each in ("fox", "cat", "hen")]
ASK = {"name": "answer", "prompt": "{{ text }}"}
CHUNK = {"name": "text", "chunk": "text", "size": 30}
COLLECTED = [
    CHUNK | {"name": "part"},
    ASK | {"prompt": "{{ part }}"},
    {"name": "all", "collect": "answer"},
]
NESTED = [
    CHUNK,
    {"name": "item", "explode": "[text ~ ' 1', text ~ ' 2']"},
    ASK | {"prompt": "{{ item }}"},
]
CORRECTED = f"{RIGHT}\n\n{FOUND}"
# A job's keys, and the prompts that the correction costs it.
JOBS = {
    "files": ({"input": "word"}, ["\n\n".join(A).replace(WRONG, CORRECTED)]),
    "openings": ({"input": "word", "steps": [ASK | {"prompt": "{{ text[:9] }}"}]}, []),
    "pages": ({"input": {"path": "pdf", "pages": True}}, [CORRECTED]),
    "chunks": ({"input": "word", "steps": [CHUNK, ASK]}, [RIGHT, FOUND]),
    "chunks with ids": (
        {"input": {"path": "word", "id": "path"}, "steps": [CHUNK, ASK]},
        [RIGHT, FOUND],
    ),
    "chunks of copies": (
        {"input": {"path": "word", "repeat": 2}, "steps": [CHUNK, ASK]},
        [RIGHT, FOUND] * 2,
    ),
    "collected chunks": ({"input": "word", "steps": COLLECTED}, [RIGHT, FOUND]),
    "pieces of chunks": (
        {"input": "word", "steps": NESTED},
        [f"{text} {n}" for text in (RIGHT, FOUND) for n in (1, 2)],
    ),
    "workbook": ({"input": "a.xlsx"}, [CORRECTED]),
    "tables": (
        {
            "input": {"grid": {"n": [0, 1, 2]}},
            "tables": {"facts": "a.xlsx"},
            "steps": [ASK | {"prompt": "{{ facts[n].text }}"}],
        },
        [CORRECTED],
    ),
}


@pytest.fixture
def library(project, extracted, never_twice):
    for folder, content in ("word/{}.docx", word), ("pdf/{}.pdf", pdf):
        for name, texts in ("a", A), ("b", B):
            project.write(folder.format(name), "")
            (project.folder / folder.format(name)).write_bytes(content(*texts))
    sheet = [["text", "kind"], *([text, "fact"] for text in A)]
    (project.folder / "a.xlsx").write_bytes(saved(workbook(Data=sheet).save))
    project.job(sampling={"temperature": 1}, steps=[ASK])
    return project


@pytest.fixture
def correct(monkeypatch):
    """Has every reader read WRONG rightly, and raises the revisions of those that are named."""
    parts = child.parts

    def corrected(task):
        for part in parts(task):
            if isinstance(part, Page):
                yield part._replace(text=part.text.replace(WRONG, CORRECTED))
            elif isinstance(part, SheetRow):
                yield part._replace(cells=[each.replace(WRONG, CORRECTED) for each in part.cells])

    def correct(*readers):
        monkeypatch.setattr(child, "parts", corrected)
        for reader in readers or set(formats.READERS.values()):
            monkeypatch.setitem(formats._REVISIONS, reader, formats._REVISIONS[reader] + 1)

    return correct


def checkpoint(project):
    return closing(sqlite3.connect(project.run_folder / "checkpoint.sqlite"))


def answers(project):
    with checkpoint(project) as db:
        return set(db.execute("""SELECT * FROM answers WHERE record NOT LIKE '%{"note":%'"""))


def extractions(project):
    return set((project.run_folder / "extracted").iterdir())


def as_format_2(project):
    """As release 0.2.0 left a run folder: with no notes, and no revision in a file's name."""
    with checkpoint(project) as db:
        db.executescript(
            """DROP TABLE aliases; DROP TABLE copies; DROP TABLE crowds; DROP TABLE sketches;
            DELETE FROM answers WHERE record LIKE '%{"note":%'; PRAGMA user_version = 2;"""
        )
    (project.run_folder / "checkpoint.sqlite-digest").unlink()
    for file in extractions(project):
        file.rename(file.with_name(file.name.partition(".")[2]))


def asked_in_a_run(project):
    project.log.write_text("")
    project.run()
    return sorted(project.prompts())


@pytest.mark.parametrize("is_format_2", [False, True])
@pytest.mark.parametrize("kind", JOBS)
def test_a_finished_job_generates_only_for_changed_text(library, correct, kind, is_format_2):
    keys, changed = JOBS[kind]
    library.run(**keys)
    if is_format_2:
        as_format_2(library)
    before, outdated = answers(library), extractions(library)
    correct()
    assert asked_in_a_run(library) == sorted(changed)
    assert WRONG not in str(rows := library.rows())
    assert before <= answers(library) and outdated < extractions(library)

    current = extractions(library) - outdated
    assert f"{len(outdated)} outdated extraction" in library.cli("prune", "--yes").stdout
    assert extractions(library) == current
    assert asked_in_a_run(library) == [] and library.rows() == rows


@pytest.mark.parametrize("is_format_2", [False, True])
def test_a_trial_before_the_run_loses_no_answer(library, correct, is_format_2):
    (library.folder / "word/a.docx").rename(library.folder / "word/c.docx")
    library.run(input="word", steps=[CHUNK, ASK])
    if is_format_2:
        as_format_2(library)
    correct()
    assert library.cli("run", "--limit=1").exit_code == 0
    assert asked_in_a_run(library) == [FOUND, RIGHT]


def test_a_stopped_job_goes_on_with_the_corrected_text(library, correct):
    library.job(input="word", steps=[CHUNK, ASK])
    library.cli("run", "--limit=1")
    correct()
    assert asked_in_a_run(library) == sorted([RIGHT, FOUND, *B])


def test_unfinished_pieces_of_format_2_move_with_the_one_before(library, correct):
    library.run(input="word", steps=[CHUNK, ASK])
    as_format_2(library)
    with checkpoint(library) as db, db:
        db.execute("DELETE FROM outcomes WHERE instr(result, CAST('The bat' AS BLOB))")
    correct()
    assert asked_in_a_run(library) == [FOUND, RIGHT]


def test_only_the_corrected_readers_files_are_extracted(library, correct, extracted):
    library.run(input=["word", "pdf"])
    extracted.clear()
    correct("web")
    assert library.status()["state"] == "complete" and library.generated() == 0 and not extracted
    correct("pdf")
    assert library.generated() == 1 and extracted == ["a.pdf", "b.pdf"]


def test_a_file_that_was_refused_is_read_and_its_rejection_pruned(library, correct, monkeypatch):
    def refusing(task, parts=child.parts):
        if task.path.name == "a.docx":
            raise Rejected("damaged")
        return parts(task)

    monkeypatch.setattr(child, "parts", refusing)
    assert library.run(input="word")["rows"]["failed"] == 1
    correct()
    assert library.generated() == 1 and library.column("path") == ["a.docx", "b.docx"]
    library.cli("prune", "--dry-run")
    assert len(extractions(library)) == 4
    assert "uses 0 of 2" in library.cli("prune", "--yes").stdout
    assert [file.suffix for file in extractions(library)] == [".gz", ".gz"]


def test_references_are_extracted_again(library, correct):
    library.input([{"text": WRONG}, {"text": CORRECTED}])
    library.run(
        steps=[{"dedup": "{{ text }}", "against": {"path": "a.xlsx", "text": "{{ text }}"}}]
    )
    assert library.column("text") == [CORRECTED]
    correct()
    library.run()
    assert library.column("text") == [WRONG]


def test_an_export_writes_no_outdated_text(library, correct):
    library.run(input={"path": "pdf", "pages": True})
    texts = library.column("text")
    texts.remove(WRONG)
    correct()
    library.cli("export")
    assert library.column("text") == texts
