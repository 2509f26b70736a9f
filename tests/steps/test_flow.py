"""`when` and `while`."""

import json
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import JobError

COUNTDOWN = {"while": "left > 0", "rounds": 3, "steps": [{"name": "left", "set": "left - 1"}]}


def stages(summary):
    """Without their costs."""
    left_out = ("step", "requests", "prompt_tokens", "completion_tokens")
    return {
        stage["step"]: {key: each for key, each in stage.items() if key not in left_out}
        for stage in json.loads(json.dumps(summary["funnel"]))
    }


def test_when_asks_the_model_only_for_rows_that_need_it(project):
    project.input([{"q": f"q{n}", "hard": n % 3 == 0} for n in range(6)])
    step = {"name": "a", "prompt": "{{ q }}", "when": "hard"}
    summary = project.run(steps=[step, {"keep": "false", "when": "q == 'q1' and not a"}])
    assert sorted(project.prompts()) == ["q0", "q3"]
    assert [(row["q"], row["a"] is None) for row in project.rows()] == [
        ("q0", False), ("q2", True), ("q3", False), ("q4", True), ("q5", True),
    ]  # fmt: skip
    assert stages(summary) == {
        "a": {"in": 6, "out": 6, "filtered": 0, "failed": 0, "skipped": 4},
        "keep": {"in": 6, "out": 5, "filtered": 1, "failed": 0, "skipped": 5},
    }
    assert summary["rows"] == {"kept": 5, "filtered": 1, "failed": 0, "pending": 0}
    assert "4 skipped" in project.cli("run").output
    assert "4 skipped" in (project.run_folder / "report.html").read_text()


def test_a_skipped_step_s_reasoning_and_transcript_are_null_too(project):
    project.input([{"hard": False}])
    step = {"name": "a", "turns": ["Hi"], "thinking": True, "when": "hard"}
    project.run(steps=[step, {"name": "all", "set": "[a, a_reasoning, a_messages]"}])
    assert project.column("all") == [[None, None, None]]


def test_a_skipped_split_leaves_one_row(project):
    project.input([{"xs": [1, 2]}, {"xs": []}, {"xs": [3]}])
    sampling = {"n": 2, "temperature": 1}
    steps = [
        {"name": "x", "explode": "xs", "when": "xs"},
        {"name": "a", "prompt": "Hi", "sampling": sampling, "when": "x == 3"},
    ]
    project.run(steps=steps)
    assert [(row["x"], bool(row["a"])) for row in project.rows()] == [
        (1, False), (2, False), (None, False), (3, True), (3, True),
    ]  # fmt: skip


def test_a_repeat_replaces_the_column_and_all_that_came_with_it(project):
    project.input([{"q": "one"}, {"q": "two"}])
    first = {"name": "a", "prompt": "{{ q }} [[long]]", "thinking": True}
    again = {"name": "a", "prompt": "[[say mended]]", "when": "q == 'two'"}
    summary = project.run(steps=[first, again], sampling={"max_tokens": 5})
    one, two = project.rows()
    assert one["a_reasoning"] and one["_meta"]["a"]["finish_reason"] == "length"
    assert two["a"] == "mended" and two["_meta"]["a"]["finish_reason"] == "stop"
    assert "a_reasoning" not in two
    assert summary["truncated"] == 1 and list(stages(summary)) == ["a", "a 2"]

    project.run(output={"path": "chat", "format": "chat"})
    asked = [row["messages"][0]["content"] for row in project.rows("chat/train.jsonl")]
    assert asked == ["[[say mended]]"]


def test_set_and_redo_name_a_repeat_by_its_number(project):
    project.input([{"q": "one"}])
    inner = [{"name": "a", "prompt": "second"}]
    project.run(
        steps=[{"name": "a", "prompt": "first"}, {"while": True, "rounds": 1, "steps": inner}]
    )
    project.cli("run", "--redo", "a 2")
    project.cli("run", "--set", "steps.a 2.prompt=third")
    assert project.prompts() == ["first", "second", "second", "third"]


def test_an_input_column_is_replaced_by_a_value_of_another_type(project):
    pq.write_table(
        pa.table({"x": [1, 2], "x_reasoning": ["p", "q"]}), project.folder / "in.parquet"
    )
    steps = [{"name": "x", "set": "x + 0.5", "when": "x == 2"}]
    project.run(input="in.parquet", steps=steps, output="out/rows.parquet")
    table = pq.read_table(project.folder / "out/rows.parquet", columns=["x", "x_reasoning"])
    assert table.to_pydict() == {"x": [1, 2.5], "x_reasoning": ["p", None]}


def test_a_row_with_no_conversation_fails_a_chat_export_by_itself(project):
    project.input(["yes", "no"])
    project.run(when="prompt == 'yes'", output={"path": "out/rows", "format": "chat"})
    assert len(project.rows("out/rows/train.jsonl")) == 1
    assert "the model did not write this row's response" in project.rejected()[0]["reason"]


def test_a_batch_result_has_the_last_answer_that_its_row_has(project):
    project.input([{"level": level} for level in range(3)])
    steps = [
        {"name": "draft", "prompt": "[[say rough]]", "when": "level > 0"},
        {"name": "final", "prompt": "[[say smooth]]", "when": "level > 1"},
        {"name": "note", "prompt": "Hi", "sampling": {"n": 2, "temperature": 1}},
        {"name": "notes", "collect": "note"},
    ]
    project.run(steps=steps, output={"path": "out/rows.jsonl", "format": "openai-batch"})
    unanswered, *answered = project.rows()
    assert unanswered["error"]["message"] == "no step left an answer for this request"
    choices = [line["response"]["body"]["choices"][0] for line in answered]
    assert [choice["message"]["content"] for choice in choices] == ["rough", "smooth"]


def test_a_loop_tests_first_and_lets_the_row_go_on_either_way(project):
    project.input([{"left": n} for n in (0, 1, 2, 5)])
    seen = {"name": "seen", "set": "round", "when": "left == 0 or round == 1"}
    summary = project.run(steps=[COUNTDOWN | {"name": "log", "steps": [*COUNTDOWN["steps"], seen]}])
    assert project.column("left") == [0, 0, 0, 2]
    assert project.column("seen") == [None, 1, 2, 1]
    assert project.column("log") == [
        [],
        [{"left": 0, "seen": 1}],
        [{"left": 1, "seen": 1}, {"left": 0, "seen": 2}],
        [{"left": 4, "seen": 1}, {"left": 3}, {"left": 2}],
    ]
    assert "round" not in project.rows()[3]
    assert stages(summary) == {
        "log": {"in": 4, "out": 4, "filtered": 0, "failed": 0, "rounds": [3, 2, 1]},
        "left": {"in": 6, "out": 6, "filtered": 0, "failed": 0},
        "seen": {"in": 6, "out": 6, "filtered": 0, "failed": 0, "skipped": 2},
    }
    assert "rows in each round: 3, 2, 1" in project.cli("run").output


def test_an_inner_loop_counts_its_own_rounds(project):
    project.input([{"trail": ""}])
    inner = {
        "while": "round < 3",
        "rounds": 5,
        "steps": [{"name": "trail", "set": "trail ~ round"}],
    }
    after = {"name": "trail", "set": "trail ~ '/' ~ round ~ ' '"}
    project.run(steps=[{"while": "true", "rounds": 2, "steps": [inner, after]}])
    assert project.column("trail") == ["12/1 12/2 "]


def test_a_loop_records_a_column_that_is_named_round(project):
    project.input([{"round": "heat"}])
    steps = [{"name": "round", "set": "'final'"}]
    project.run(steps=[{"while": True, "rounds": 1, "name": "log", "steps": steps}])
    assert project.column("log") == [[{"round": "final"}]]


def test_each_round_draws_anew_and_raising_rounds_keeps_the_earlier_ones(project):
    project.input([{"q": "one"}, {"q": "two"}])
    steps = [{"name": "a", "prompt": "{{ q }}"}, {"name": "pick", "set": "range(9999) | random"}]
    loop = {"while": "true", "rounds": 2, "name": "log", "steps": steps}
    assert project.generated(steps=[loop], sampling={"temperature": 1}) == 4
    before = project.column("log")
    assert project.generated(steps=[loop | {"rounds": 3}]) == 2
    for log, earlier in zip(project.column("log"), before, strict=True):
        assert log[:2] == earlier
        assert len({each["a"] for each in log}) == len({each["pick"] for each in log}) == 3


def test_python_sees_the_round_and_the_replaced_column(project):
    project.write("grow.py", "def by_round(row):\n    return row['size'] * 10 + row['round']\n")
    project.input([{"size": 7}])
    steps = [{"name": "size", "python": "grow:by_round"}]
    project.run(steps=[{"while": "true", "rounds": 3, "steps": steps}])
    assert project.column("size") == [7123]


def test_a_split_that_closes_in_its_round_may_repeat_many_times(project):
    project.input([{"q": "one"}])
    sampled = {"name": "a", "prompt": "{{ a or q }}", "sampling": {"n": 4, "temperature": 1}}
    loop = {"while": "true", "rounds": 40, "steps": [sampled, {"best": "_meta.sample"}]}
    summary = project.run(steps=[loop])
    assert summary["rows"] == {"kept": 1, "filtered": 120, "failed": 0, "pending": 0}
    assert summary["requests"]["generated"] == 160 and project.rows()[0]["_meta"]["sample"] == 3


def test_a_killed_loop_resumes_mid_way(project, monkeypatch):
    project.input([{"q": f"q{n}"} for n in range(40)])
    steps = [{"name": "a", "prompt": "{{ q }} {{ a or '' }}"}]
    loop = {"while": "true", "rounds": 6, "name": "log", "steps": steps}
    project.job(steps=[loop], sampling={"temperature": 1})
    project.apart("whole").run()
    project.job(run={"batch_size": 4})
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.02")
    process = project.start()
    project.wait_for_rows(4)
    process.send_signal(signal.SIGKILL)
    process.wait()
    done = project.status()["requests"]["generated"]
    monkeypatch.delenv("FAKE_STEP_SECONDS")
    assert 0 < project.generated() <= 240 - done < 240
    assert project.rows() == project.rows("whole.jsonl")


def looped(*steps, rounds=2):
    return [{"while": "true", "rounds": rounds, "steps": list(steps)}]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (looped({"dedup": "{{ x }}"}), r"steps\.0\.steps\.0\.dedup: dedup cannot be inside while"),
        (looped({"cap": 1, "by": "x"}), "cap cannot be inside while"),
        (looped({"best": "x", "by": "x"}), "by cannot be inside while"),
        (looped({"explode": "x", "name": "y"}), "must close within its round"),
        (looped({"explode": "x", "name": "y"}, {"best": "y", "top": 2}), "must close within"),
        ([{"explode": "x", "name": "y"}, *looped({"vote": "y"})], "in the same round"),
        (looped(*looped({"keep": "x"}, rounds=1000), rounds=1000), "over 10,000 steps"),
        (looped({"keep": "x"}, rounds=1001), "rounds: should be less than or equal to 1000"),
        (looped({"keep": "x", "whn": "x"}), r"steps\.0\.steps\.0\.whn: .* did you mean when"),
        (looped({"name": "y", "set": "z"}), "z is undefined"),
        ([{"while": "x", "steps": [{"keep": "x"}]}], "rounds: this key is required"),
        ([*looped({"keep": "x"}), {"keep": "round"}], "round is undefined"),
        ([{"name": "x", "set": "1"}], "the input already has a column x"),
        (
            [{"name": "y", "set": "1", "when": "x"}, {"name": "y", "set": "2"}],
            "two steps are named",
        ),
        ([{"collect": "x", "name": "y", "when": "x"}], "when: unknown key"),
        ([{"keep": "x", "when": "z"}], r"steps\.0\.when: z is undefined"),
    ],
)
def test_flow_that_cannot_be_meant_is_refused(project, steps, message):
    project.input([{"x": 1}])
    with pytest.raises(JobError, match=message):
        project.run(steps=steps)


def test_weighted_follows_its_weights_and_random_points_to_it(project):
    project.input([{"n": n} for n in range(1000)])
    weights = '{"a": 7, "b": 3, "c": 0}'
    project.job(steps=[{"name": "w", "set": f"{weights} | weighted"}])
    assert "weights" not in project.cli("run").output
    drawn = project.column("w")
    assert 650 < drawn.count("a") < 750 and set(drawn) == {"a", "b"}
    project.run(fresh=True)
    assert project.column("w") == drawn

    with pytest.raises(JobError, match=r"use \| weighted"):
        project.run(steps=[{"name": "w", "set": f"{weights} | random"}])


@pytest.mark.parametrize("weights", [["a"], {}, {"a": 0}, {"a": -1, "b": 2}, {"a": "7"}])
def test_weights_that_are_none_fail_their_row(project, weights):
    project.input([{"w": weights}])
    project.run(steps=[{"name": "x", "set": "w | weighted"}])
    assert "weighted needs" in project.rejected()[0]["reason"]
