import json
from datetime import date
from decimal import Decimal

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline import JobError, RunError
from pipeline.steps import join

JOIN = {"join": "docs.jsonl", "name": "doc", "key": "k"}
ASK = {"prompt": "{{ doc.title }}?"}
DOCS = [{"k": 1, "title": "Tides"}, {"k": 2, "title": "Boats"}]


@pytest.fixture
def project(project):
    project.input([{"k": 2}, {"k": 3}, {"k": 1}, {"k": 2}])
    project.input(DOCS, "docs.jsonl")
    return project


def titles(project):
    return [doc and doc["title"] for doc in project.column("doc")]


def test_the_column_is_the_row_with_the_same_key_or_null(project):
    project.run(steps=[JOIN])
    assert project.column("doc") == [DOCS[1], None, DOCS[0], DOCS[1]]


def test_which_keys_are_equal():
    alike = [
        [7, "7", 7.0, " 7 ", "7.0", Decimal("7.00"), b"7"],
        ["007"],
        ["a "],
        ["a"],
        [0, -0.0, "0"],
        [1],
        [True, "true"],
        [1.1, "1.1"],
        ["1.10"],
        [2**53, str(2**53)],
        [2**53 + 1],
        [float(2**53)],
        [10**30, str(10**30), Decimal(10**30)],
        ["é", "e\u0301"],
        ["É"],
        [date(2024, 5, 1), "2024-05-01"],
        [[1, "a"], [1.0, "a"]],
        ["\ud800"],
    ]
    spelled = [set(map(join._spelled, keys)) for keys in alike]
    assert [len(each) for each in spelled] == [1] * len(alike)
    assert len(set().union(*spelled) - {b""}) == len(alike)


def test_a_key_that_is_null_empty_or_missing_matches_nothing(project):
    keyless = [{"k": None}, {"k": ""}, {"k": float("nan")}, {}]
    project.input([*keyless, {"K": "1"}])
    project.input(keyless * 2 + DOCS, "docs.jsonl")
    project.job(steps=[JOIN])
    assert "steps.0.join: k is empty in 8 rows" in project.cli("run").output
    assert titles(project) == [None] * 4 + ["Tides"]


@pytest.mark.parametrize(
    "source",
    [
        "docs.csv",
        "docs.parquet",
        "parts",
        "parts/*.jsonl",
        ["parts/1.jsonl", "parts/2.jsonl"],
        {"path": "bare.csv", "header": 2, "encoding": "cp1252"},
        {"dataset": "./saved"},
    ],
)
def test_it_takes_what_input_does(project, source):
    project.write("docs.csv", "\ufeffK;title\r\n1;Tides\r\n2;Boats\r\n")
    (project.folder / "bare.csv").write_text("é,é\nk,title\n1,Tides\n2,Boats\n", "cp1252")
    pq.write_table(pa.Table.from_pylist(DOCS), project.folder / "docs.parquet")
    datasets.Dataset.from_list(DOCS).save_to_disk(project.folder / "saved")
    for doc in DOCS:
        project.input([doc], f"parts/{doc['k']}.jsonl")
    project.run(steps=[JOIN | {"join": source}])
    assert titles(project) == ["Boats", None, "Tides", "Boats"]


def test_documents_are_joined_by_their_paths(project):
    project.write("notes/a.md", "Tides")
    project.write("notes/b.html", "<p>Boats</p>")
    project.input([{"path": "b.html"}, {"path": "a.md"}])
    project.run(steps=[JOIN | {"join": "notes", "key": "path"}])
    assert [doc["text"].strip() for doc in project.column("doc")] == ["Boats", "Tides"]


def test_a_grid_can_be_joined_and_a_limit_set_from_the_command_line(project):
    project.run(steps=[JOIN | {"join": {"grid": {"k": [1, 3], "title": "Any"}}}])
    assert titles(project) == [None, "Any", "Any", None]
    project.job(steps=[JOIN])
    project.cli("run", "--set", "steps.doc.join.limit=1")
    assert titles(project) == [None, None, "Tides", None]


def test_a_repeated_key_is_refused_with_its_files_and_lines(project):
    project.input([{"k": "2"}, {"k": 9}, {"k": 9}] + [{"k": 2.0}] * 6, "more.jsonl")
    with pytest.raises(JobError) as refusal:
        project.run(steps=[{"prompt": "Hi"}, JOIN | {"join": ["docs.jsonl", "more.jsonl"]}])
    assert str(refusal.value).endswith(
        "steps.1.join: k '2' is repeated, at docs.jsonl:2, more.jsonl:1, more.jsonl:4, "
        "more.jsonl:5, more.jsonl:6 and 3 other rows. A key must name one row. "
        "Likewise for 1 other key."
    )
    assert not project.requests()


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([JOIN | {"join": "broken.jsonl"}], "join: broken.jsonl:2: not valid JSON"),
        ([JOIN | {"join": {"path": "docs.jsonl", "encoding": "odd"}}], "`join.encoding` 'odd'"),
        ([JOIN | {"join": "excel.csv"}], "excel.csv:2: not valid UTF-8.*`join: {path"),
        ([JOIN | {"join": "nowhere.jsonl"}], "steps.1.join: .*nowhere.jsonl"),
        ([JOIN | {"join": "other.jsonl"}], "no row of it has a value for k; its columns are key"),
        ([JOIN | {"key": "title"}], "steps.1.key: title is undefined"),
        ([JOIN | {"name": "k"}], "the input already has a column k"),
        ([JOIN | {"join": {"pth": "docs.jsonl"}}], "did you mean path"),
        ([JOIN | {"join": "**/*.jsonl"}], "somewhere that `steps.1.join` does not reach"),
        ([JOIN, {"name": "b", "prompt": "{{ doc.titel }}"}], "no field titel; did you mean title"),
        ([JOIN | {"when": "k"}, {"keep": "doc.titel"}], "no field titel"),
    ],
)
def test_what_is_refused_before_generating(project, steps, message):
    project.write("broken.jsonl", '{"k": 1}\n{"k": \n')
    (project.folder / "excel.csv").write_text("k\nZürich\n", "cp1252")
    project.input([{"key": 1}], "other.jsonl")
    with pytest.raises(JobError, match=message):
        project.run(steps=[{"prompt": "Hi"}, *steps])
    assert not project.requests()


def test_check_finds_a_misspelled_field(project):
    project.job(steps=[JOIN, {"keep": "doc.titel"}])
    checked = project.cli("check")
    assert checked.exit_code == 2 and "did you mean title" in checked.output


def test_an_edit_generates_only_for_the_prompts_that_it_changes(project):
    steps = [JOIN, {"keep": "doc"}, ASK]
    assert project.generated(steps=steps, sampling={"temperature": 1}) == 3
    project.input([{"k": 2, "title": "Boats", "new": 1}, {"k": 1, "title": "Ebb"}], "docs.jsonl")
    assert project.status()["rows"]["pending"] == 1
    assert project.generated() == 1 and project.prompts()[-1] == "Ebb?"
    project.input([{"k": 2, "title": "Boats", "new": 2}, {"k": 1, "title": "Ebb"}], "docs.jsonl")
    project.cli("export")
    assert project.column("doc")[0]["new"] == 2


def test_an_edit_while_it_is_read_is_not_taken_for_the_new_file(project, monkeypatch):
    check_keys = join._Table._check_keys

    def edit(table):
        project.input(DOCS[:1], "docs.jsonl")
        check_keys(table)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"docs\.jsonl changed"):
        patch.setattr(join._Table, "_check_keys", edit)
        project.run(steps=[JOIN])
    project.run()
    assert titles(project) == [None, None, "Tides", None]


def test_when_and_loops(project):
    project.input([{"k": 1, "next": 2}, {"k": 2, "next": 3}], "docs.jsonl")
    steps = [JOIN, {"name": "k", "set": "doc.next | default(9)"}]
    project.run(steps=[{"while": "k < 4", "rounds": 5, "steps": steps, "name": "way"}])
    ways = [[each["k"] for each in way] for way in project.column("way")]
    assert ways == [[3, 9], [9], [2, 3, 9], [3, 9]]
    project.run(steps=[JOIN | {"when": "k < 2"}])
    assert project.column("doc") == [None, None, {"k": 1, "next": 2}, None]


def test_truncated_text_stays_marked(project):
    project.input([{"k": 1, "prompt": "[[long]]"}, {"k": 2, "prompt": "Hi"}])
    project.apart("earlier").run(sampling={"max_tokens": 50})
    output = {"path": "out/rows.jsonl", "columns": {"text": "doc.response", "asked": "doc.prompt"}}
    project.run(steps=[JOIN | {"join": "earlier.jsonl"}], output=output)
    assert project.column("asked") == ["Hi"]
    assert "response is truncated in the input" in project.rejected()[0]["reason"]
    project.run(output=output | {"columns": {"asked": "doc.prompt"}})
    assert project.column("asked") == ["[[long]]", "Hi"]


def test_a_row_that_a_truncated_key_found_is_marked(project):
    project.input(["[[long]]"])
    first = {"name": "k", "sampling": {"max_tokens": 3}}
    project.run(steps=[first])
    project.input([{"k": project.column("k")[0]}], "docs.jsonl")
    project.run(steps=[first, JOIN])
    assert project.column("_meta")[0]["truncated_columns"] == ["k", "doc"]


def test_tools_from_parquet_lose_the_nulls_that_arrow_gave_them(project):
    tools = [[{"name": "a", "description": "First"}], [{"name": "b", "strict": True}]]
    table = pa.table({"k": [1, 2], "offered": tools})
    pq.write_table(table, project.folder / "docs.parquet")
    project.input([{"k": 1}])
    gold = {"name": "same", "set": json.dumps(tools[0]), "gold": "doc.offered"}
    summary = project.run(steps=[JOIN | {"join": "docs.parquet"}, gold])
    assert summary["metrics"]["same"]["accuracy"] == 1


def test_a_filter_on_it_moves_up_to_it_and_no_further(project):
    steps = [{"name": "a", "prompt": "a{{ k }}"}, JOIN, {"prompt": "b{{ k }}"}, {"keep": "doc"}]
    project.run(steps=steps)
    assert sorted(project.prompts()) == ["a1", "a2", "a3", "b1", "b2"]


def test_a_target_by_a_joined_field(project):
    project.run(steps=[JOIN, {"keep": "doc"}, ASK], target={"rows": 1, "by": "doc.title or ''"})
    assert titles(project) == ["Boats", "Tides"]


def test_preview_reads_the_input_once_and_compare_varies_it(project, monkeypatch):
    readings = []
    monkeypatch.setattr(join._Table, "_check_keys", lambda table: readings.append(1))
    project.job(steps=[JOIN, {"keep": "doc"}, ASK])
    assert "Boats?" in project.cli("preview").output and len(readings) == 1
    project.input([{"k": 1, "title": "Ebb"}, DOCS[1]], "new.jsonl")
    varied = [f"--vary=steps.doc.join={name}" for name in ("docs.jsonl", "new.jsonl")]
    variants = json.loads(project.cli("compare", *varied, "--json").stdout)["variants"]
    assert [each["generated"] for each in variants] == [0, 1]


def test_generate_joins_a_file_and_notices_its_edit(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    for title in "Tides", "Ebb":
        project.input([{"k": 1, "title": title}], "docs.jsonl")
        result = pipeline.generate([{"k": "1"}, {"k": "5"}], steps=[JOIN], quiet=True)
        assert list(result["doc"]) == [{"k": 1, "title": title}, None]


def test_a_dataset_names_no_folder_of_this_machine(project, tmp_path_factory):
    outside = tmp_path_factory.mktemp("private")
    earlier = {"_meta": {"source": {"file": f"{outside}/first.jsonl", "line": 1}}}
    (outside / "docs.jsonl").write_text(json.dumps(DOCS[0] | earlier))
    datasets.Dataset.from_list(DOCS).save_to_disk(outside / "saved")
    sources = [f"{outside}/*.jsonl", {"dataset": f"{outside}/saved"}, "docs.jsonl"]
    steps = [JOIN | {"join": each, "name": f"doc{at}"} for at, each in enumerate(sources)]
    project.run(steps=steps, output="out/set")
    written = "".join(file.read_text() for file in (project.folder / "out/set").iterdir())
    assert "first.jsonl" in written and str(outside.parent) not in written
