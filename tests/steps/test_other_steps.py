import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import JobError
from pipeline.steps.chunking import chunks
from tests.fakes import WORDS


def test_set_keep_and_explode_with_their_funnel(project):
    project.input([{"id": "a", "Item List": [1, 2, 3]}, {"Item List": []}, {"Item List": 5}])
    steps = [
        {"explode": 'row["item list"]', "name": "item"},
        {"set": "item * 10", "name": "ten"},
        {"keep": "ten > 10"},
    ]
    summary = project.run(steps=steps)
    assert [(row["_meta"]["id"], row["ten"]) for row in project.rows()] == [
        ("a/1", 20),
        ("a/2", 30),
    ]
    assert [tuple(stage.values())[:5] for stage in summary["funnel"]] == [
        ("item", 3, 3, 1, 1),
        ("ten", 3, 3, 0, 0),
        ("keep", 3, 2, 1, 0),
    ]
    assert [(each["status"], each["step"], each["line"]) for each in project.rejected()] == [
        ("filtered", "keep", 1),
        ("filtered", "item", 2),
        ("failed", "item", 3),
    ]
    assert not project.log.exists()


def test_chunks_are_cut_at_the_best_break(project):
    project.input([{"text": "One two. Three four.\n\nFive six seven. Eight nine ten eleven."}])
    project.run(steps=[{"chunk": "text", "name": "piece", "size": 30}])
    assert project.column("piece") == [
        "One two. Three four.",
        "Five six seven.",
        "Eight nine ten eleven.",
    ]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([" ", "\n", ". ", "x", "x", "x"])), st.integers(1, 12), st.data())
def test_chunks_fit_and_lose_nothing(parts, size, data):
    text = "".join(chr(0x4E00 + n) if part == "x" else part for n, part in enumerate(parts))
    overlap = data.draw(st.integers(0, size - 1))
    pieces = list(chunks(text, size, overlap))
    assert all(0 < len(piece) <= size and piece in text for piece in pieces)
    assert {*"".join(pieces), " ", "\n"} == {*text, " ", "\n"}
    if not overlap:
        assert "".join("".join(pieces).split()) == "".join(text.split())


def test_python_results_last_until_the_module_changes(project):
    source = "def half(row):\n    open({!r}, 'a').write('.')\n    return 12 // row.pop('n')\n"
    calls = project.folder / "calls"
    project.write("tools.py", source.format(str(calls)))
    project.input([{"n": 3}, {"n": 0}])
    project.run(steps=[{"python": "tools:half", "name": "half"}])
    assert [(row["n"], row["half"]) for row in project.rows()] == [(3, 4)]
    assert project.rejected()[0]["reason"].startswith("ZeroDivisionError")
    assert project.rejected()[0]["reason"].endswith("(tools.py:3)")
    project.input([{"n": 6}, {"n": 3}, {"n": 0}])
    project.run()
    assert calls.read_text() == "..."
    project.write("tools.py", source.format(str(calls)).replace("12 //", "18 //"))
    project.run()
    assert project.column("half") == [3, 6]


@pytest.mark.parametrize("body", ["return {1}", "return float('nan')", "raise SystemExit"])
def test_a_bad_function_fails_only_its_row(project, body):
    project.write("tools.py", f"def f(row):\n    if row['n']: {body}\n")
    project.input([{"n": 0}, {"n": 1}])
    rows = project.run(steps=[{"python": "tools:f", "name": "f"}])["rows"]
    assert (rows["kept"], rows["failed"]) == (1, 1)


def test_dedup_keeps_the_first_whatever_order_answers_come_in(project, monkeypatch):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.0001")
    project.input([{"n": n, "prompt": f"{n} [[say {n % 7}]]"} for n in range(60)])
    project.run(steps=[{}, {"dedup": "{{ response }}"}])
    assert project.column("n") == list(range(7))


def test_near_duplicates_go_and_others_stay(project):
    rng = random.Random(0)
    texts = [rng.choices(WORDS, k=30) for _ in range(100)]
    near = [[*words[:9], "CHANGED", *words[10:]] for words in texts]
    far = [words[:15] + rng.choices(WORDS, k=15) for words in texts]
    project.input([{"text": " ".join(words)} for words in texts + near + far])
    project.run(steps=[{"dedup": "{{ text }}", "similarity": 0.7}])
    assert project.column("text") == [" ".join(words) for words in texts + far]


def test_a_constant_dedup_is_refused(project):
    project.input([{"text": "a"}])
    with pytest.raises(JobError, match="same for every row"):
        project.run(steps=[{"dedup": "text"}])


def test_best_of_the_latest_samples(project):
    project.input([{"parts": ["a", "b"]}])
    steps = [
        {"explode": "parts", "name": "part"},
        {"prompt": "{{ part }}", "sampling": {"temperature": 1, "n": 4}},
        {"keep": "_meta.sample != 3"},
        {"best": "[_meta.sample, 1] | min"},
    ]
    project.run(steps=steps)
    assert [(row["part"], row["_meta"]["sample"]) for row in project.rows()] == [("a", 1), ("b", 1)]


def test_best_by_reaches_across_the_whole_input(project, monkeypatch):
    monkeypatch.setattr("pipeline.runner.walk.SUBMIT_BATCH", 4)
    monkeypatch.setattr("pipeline.workers.inline.InlineWorker.capacity", 8)
    project.input([{"n": n, "prompt": f"{n} [[say {n % 20}]]"} for n in range(40)])
    steps = [{}, {"best": "response", "by": "n % 3"}, {"name": "after", "prompt": "{{ n }}"}]
    summary = project.run(steps=steps)
    assert project.column("n") == [19, 38, 39]
    assert summary["requests"] == {"generated": 43, "reused": 0}
    assert summary["rows"] == {"kept": 3, "filtered": 37, "failed": 0, "pending": 0}


def test_chat_defaults_to_the_conversation(project):
    prefilled = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "[[say lo]]"}]
    project.input([{"messages": prefilled}, "Ho [[say lo]]"])
    project.job(system="Be kind.", thinking=True, regenerate=False)
    project.run(output={"path": "out/rows", "format": "chat"})
    row, _ = project.rows("out/rows/train.jsonl")
    assert [m["content"] for m in row["messages"]] == ["Be kind.", "Hi", "[[say lo]]lo"]
    output = {"system": "", "completion": "{{ response | upper }}", "reasoning": True}
    assert project.generated(output=project.keys["output"] | output) == 0
    user, assistant = project.rows("out/rows/train.jsonl")[1]["messages"]
    assert (user["content"], assistant["content"]) == ("Ho [[say lo]]", "LO")
    assert assistant["reasoning_content"]


def test_a_row_that_cannot_be_exported_fails_alone(project):
    project.input([{"q": "a", "a": "b"}, {"q": "c"}])
    output = {"path": "out/rows", "format": "chat", "prompt": "{{ q }}", "completion": "{{ a }}"}
    assert project.run(steps=[{"keep": "q"}], output=output)["rows"]["kept"] == 1
    assert project.rejected()[0]["step"] == "output"


def test_preference_pairs_and_a_target_that_counts_them(project):
    scores = [[1, 5, 3], [2, 2, 2], [1, 2, 1], [9, 0, 4], [0, 9, 9]]
    project.input([{"prompt": f"p{n}", "scores": each} for n, each in enumerate(scores)])
    project.run(sampling={"temperature": 1, "n": 3})
    texts = project.column("response")
    output = {"path": "out/rows", "format": "preference", "score": "scores[_meta.sample]"}
    assert (
        project.run(output=output | {"margin": 2, "conversational": False}, target=2)["rows"][
            "kept"
        ]
        == 2
    )
    assert project.rows("out/rows/train.jsonl") == [
        {"prompt": "p0", "chosen": texts[1], "rejected": texts[0]},
        {"prompt": "p3", "chosen": texts[9], "rejected": texts[10]},
    ]


def test_rows_of_one_input_row_share_a_split(project):
    project.input([{"n": n, "parts": [1, 2]} for n in range(40)])
    project.run(
        input={"path": "in.jsonl", "repeat": 2},
        steps=[{"explode": "parts", "name": "part"}],
        output={"path": "out/rows", "split": {"valid": 0.5}},
    )
    train, valid = (
        {row["n"] for row in project.rows(f"out/rows/{name}.jsonl")} for name in ("train", "valid")
    )
    assert train and valid and not train & valid
