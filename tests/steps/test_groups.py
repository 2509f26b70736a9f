"""`vote`, `collect`, `top` and `cap`, and which split each of them closes."""

import random
from collections import Counter

import pytest

from pipeline import JobError

EXPLODE = {"explode": "xs", "name": "x"}


def sampled(name, n):
    return {"name": name, "prompt": name, "sampling": {"n": n, "temperature": 1}}


@pytest.mark.parametrize("by", [{}, {"by": "id"}])
def test_a_vote_s_share_is_of_the_whole_group(project, by):
    groups = [
        ["b", "a", "a", None],
        ["a", "b", "b", "a"],
        [18, "drop", 18.0, "fail", 3],
        [None, None],
        [[1], {"k": 1}, {"k": 1.0}],
    ]
    project.input([{"id": n, "xs": xs} for n, xs in enumerate(groups)])
    lose = [{"keep": "x != 'drop'"}, {"name": "y", "set": "1 / 0", "when": "x == 'fail'"}]
    project.run(steps=[EXPLODE, *lose, {"vote": "x", "name": "share", **by}])
    assert [(row["_meta"]["id"], row["x"], row["share"]) for row in project.rows()] == [
        ("0/1", "a", 0.5), ("1/0", "a", 0.5), ("2/0", 18, 0.4), ("4/1", {"k": 1}, 2 / 3),
    ]  # fmt: skip
    reasons = [each["reason"] for each in project.rejected() if each["id"].startswith("3")]
    assert reasons == ["its group has no votes"] * 2


def test_groups_close_from_the_inside_out(project):
    project.input([{"q": 1}, {"q": 2}])
    judged = [sampled("a", 4), sampled("b", 3), {"vote": "'same'", "name": "inner"}]
    summary = project.run(steps=[*judged, {"vote": "_meta.sample < 9", "name": "outer"}])
    assert [(row["inner"], row["outer"]) for row in project.rows()] == [(1, 0.75)] * 2
    assert summary["rows"]["filtered"] == 22
    for closing in ({"vote": "1"}, {"best": "0"}):
        project.run(steps=[*judged[:2], closing, {"best": "_meta.sample"}])
        assert [row["_meta"]["sample"] for row in project.rows()] == [9, 9]


@pytest.mark.parametrize(("close", "by"), [("vote", {}), ("vote", {"by": "id"}), ("best", {})])
def test_a_pair_is_of_the_answers_and_not_of_their_judge(project, close, by):
    project.input([{"id": 1}])
    steps = [sampled("answer", 2), sampled("judge", 3), {close: "judge | length"}]
    output = {"path": "pairs", "format": "preference", "score": "_meta.sample", **by}
    project.run(steps=steps, output=output)
    assert [pair["prompt"][0]["content"] for pair in project.rows("pairs/train.jsonl")] == [
        "answer"
    ]


def test_best_after_best_still_chooses_within_the_latest_n(project):
    project.input([{"xs": [1, 2]}])
    pieces = {"explode": "[5, 6]", "name": "y"}
    project.run(steps=[EXPLODE, sampled("a", 2), {"best": "0"}, pieces, {"best": "y"}])
    assert [(row["x"], row["y"]) for row in project.rows()] == [(1, 6), (2, 6)]


@pytest.mark.parametrize("by", [{}, {"by": "id"}])
def test_top_keeps_the_highest_in_input_order_and_leaves_the_split_open(project, by):
    project.input([{"id": 1, "xs": [1, 9, 5, 7, 5]}, {"id": 2, "xs": [3]}])
    top = {"best": "x", "top": 3, **by}
    project.run(steps=[EXPLODE, top, {"collect": "[x, _meta.id]", "name": "kept"}])
    assert project.column("kept") == [[[9, "1/1"], [5, "1/2"], [7, "1/3"]], [[3, "2/0"]]]


def test_collect_gives_back_the_row_as_it_was(project):
    project.input([{"id": "doc", "text": "One. Two. Three."}])
    steps = [
        {"name": "title", "prompt": "Title"},
        {"chunk": "text", "name": "text", "size": 6},
        {"name": "part", "prompt": "[[say <{{ text }}>]]"},
        {"collect": "part", "name": "parts"},
        {"name": "whole", "prompt": "[[say {{ parts | join }}]]"},
    ]
    summary = project.run(steps=steps)
    (row,) = project.rows()
    assert list(row) == ["id", "text", "title", "parts", "whole", "_meta"]
    assert (row["text"], row["whole"]) == ("One. Two. Three.", "<One.><Two.><Three.>")
    assert row["_meta"]["id"] == "doc" and "part" not in row["_meta"] and "title" in row["_meta"]
    assert summary["rows"] == {"kept": 1, "filtered": 0, "failed": 0, "pending": 0}
    assert [(each["in"], each["out"]) for each in summary["funnel"]] == [
        (1, 1), (1, 3), (3, 3), (3, 1), (1, 1),
    ]  # fmt: skip
    assert project.rejected() == [] and project.generated() == 0
    with pytest.raises(JobError, match="part is undefined"):
        project.run(steps=[*steps, {"keep": "part"}])


def test_collect_leaves_out_the_filtered_and_fails_with_the_failed(project):
    project.input([{"id": n, "xs": xs} for n, xs in enumerate([[1, -1, 2], [-1], [1, 0], []])])
    steps = [EXPLODE, {"keep": "x >= 0"}, {"name": "y", "set": "2 // x"}]
    project.run(steps=[*steps, {"collect": "y", "name": "ys"}])
    assert [(row["id"], row["ys"]) for row in project.rows()] == [(0, [2, 1]), (1, [])]
    reasons = {each["id"]: each["reason"] for each in project.rejected()}
    assert reasons["2"].startswith("part of it failed: ") and reasons["3"] == "empty"

    project.run(steps=[*steps, {"collect": "y", "name": "ys", "by": "id"}])
    assert [(row["_meta"]["id"], row["x"], row["ys"]) for row in project.rows()] == [
        ("0/0", 1, [2, 1])
    ]


def test_a_failure_reaches_an_outer_collect(project):
    project.input([{"xs": [[1, 0], [2]]}, {"xs": [[1], [2]]}])
    inner = [{"explode": "x", "name": "y"}, {"collect": "2 // y", "name": "ys"}]
    project.run(steps=[EXPLODE, *inner, {"collect": "ys", "name": "all"}])
    assert project.column("all") == [[[2], [1]]]


def test_collected_rows_have_no_part_in_a_later_vote(project):
    project.input([{"user": user, "topic": "t"} for user in "aab"])
    collect = {"collect": "topic", "by": "user", "name": "topics"}
    project.run(steps=[collect, {"vote": "topic", "by": "topic", "name": "share"}])
    assert project.column("share") == [1.0]


def test_a_cut_piece_makes_the_collected_row_count_as_cut(project):
    project.input([{"xs": ["", "[[long]]"]}, {"xs": ["fine"]}])
    steps = [EXPLODE, {"name": "a", "prompt": "{{ x }}."}, {"collect": "a", "name": "all"}]
    assert project.run(steps=steps, sampling={"max_tokens": 20})["truncated"] == 1


def test_pieces_that_were_collected_count_toward_the_error_rate(project):
    project.input([{"xs": [1] * 30}] * 3 + [{"xs": [0] * 30}])
    steps = [EXPLODE, {"name": "y", "set": "1 / x"}, {"collect": "y", "name": "ys"}]
    assert project.run(steps=steps)["rows"]["kept"] == 3


def test_rows_that_skip_a_by_keep_their_place_in_line(project):
    project.input([{"k": k, "t": t} for k, t in ((1, "same"), (0, "same"), (1, "b"), (0, "c"))])
    steps = [{"best": "1", "by": "k", "when": "k"}, {"dedup": "{{ t }}"}]
    project.run(steps=steps, target=2)
    assert [(row["k"], row["t"]) for row in project.rows()] == [(1, "same"), (0, "c")]
    project.run(steps=[{"best": "1", "by": "k", "when": "false"}, {"vote": "t", "by": "1"}])
    assert project.column("k") == [1]


def test_two_caps_count_the_same_value_apart(project):
    project.input([{"source": "a", "target": "b"}, {"source": "b", "target": "a"}])
    project.run(steps=[{"cap": 1, "by": "source"}, {"cap": 1, "by": "target"}])
    assert project.column("source") == ["a", "b"]


def test_cap_keeps_the_first_of_each_value_and_spares_the_model_the_rest(project, monkeypatch):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.001")
    project.input([{"n": n, "label": "ab"[n % 5 == 0]} for n in range(20)])
    first, second = ({"name": name, "prompt": name + " {{ n }}"} for name in ("x", "y"))
    assert project.generated(steps=[first, {"cap": 3, "by": "label"}, second]) == 6 + 6
    assert project.column("n") == [0, 1, 2, 3, 5, 10]
    assert project.rejected()[0]["reason"] == "over the cap of 3: 'a'"
    assert project.generated(run={"optimize": False}) == 20 - 6


@pytest.mark.parametrize(
    "steps",
    [
        [{"vote": "q"}],
        [{"collect": "q", "name": "all"}],
        [{"best": "q", "top": 2}],
        [sampled("a", 2), {"best": "q"}, {"vote": "q"}],
        [sampled("a", 2), {"vote": "q"}, {"best": "q", "top": 2}],
        [sampled("a", 2), {"explode": "[1]", "name": "x"}, {"best": "q"}, {"vote": "q"}],
    ],
)
def test_groups_that_are_always_one_row_are_refused(project, steps):
    project.input([{"q": 1}])
    project.job(steps=steps)
    result = project.cli("check")
    assert result.exit_code == 2 and "each group would be one row" in result.output
    assert "with by" in result.output


def random_steps(rng, names, depth=0):
    """Steps over the number `v`, each with a plain function from a list of numbers to another."""
    steps = []
    for _ in range(rng.randint(1, 3)):
        k, name = rng.randint(2, 4), f"c{next(names)}"
        kind = rng.choice(["set", "keep", "ask", "split", "split", "loop"][: 6 if depth < 2 else 3])
        if kind == "set":
            step = [{"name": "v", "set": f"(v * 7 + {k}) % 11", "when": f"v % {k}"}]
            steps.append((step, lambda v, k=k: [(v * 7 + k) % 11 if v % k else v]))
        elif kind == "keep":
            steps.append(([{"keep": f"v != {k}"}], lambda v, k=k: [v] * (v != k)))
        elif kind == "ask":
            steps.append(
                ([{"name": name, "prompt": "{{ _meta.id }}", "when": "v > 3"}], lambda v: [v])
            )
        elif kind == "loop":
            inner, run = random_steps(rng, names, depth + 1)
            steps.append(([{"while": "v % 3", "rounds": k, "steps": inner}], looping(run, k)))
        else:
            steps.append(random_split(rng, name, k, *random_steps(rng, names, depth + 1)))

    def run_all(v):
        rows = [v]
        for _, run in steps:
            rows = [w for u in rows for w in run(u)]
        return rows

    return [step for written, _ in steps for step in written], run_all


def looping(run, rounds):
    def repeat(v, left=rounds):
        return [w for u in run(v) for w in repeat(u, left - 1)] if left and v % 3 else [v]

    return repeat


def random_split(rng, name, k, inner, run):
    opening = [
        {"explode": f"range({k})", "name": name, "when": "v != 5"},
        {"name": "v", "set": f"v if v == 5 else v + {name}", "when": "true"},
    ]

    def members(v):
        return [w for i in range(k if v != 5 else 1) for w in run(v + i)]

    def vote(v):
        votes = Counter(w % 3 for w in members(v)).most_common(1)
        return [w for w in members(v) if w % 3 == votes[0][0]][:1]

    if rng.random() < 0.5:
        return [*opening, *inner, {"vote": "v % 3"}], vote
    total = {"name": "v", "set": f"(v + {name}s | sum) % 11", "when": "true"}
    closing = [{"collect": "v", "name": f"{name}s"}, total]
    return [*opening, *inner, *closing], lambda v: [(v + sum(members(v))) % 11]


@pytest.mark.parametrize("seed", range(25))
def test_any_nesting_gives_what_plain_python_would(project, monkeypatch, seed):
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.0001")  # so that answers come out of order
    steps, run = random_steps(random.Random(seed), iter(range(999)))
    project.input([{"v": v} for v in range(11)])
    project.run(steps=[*steps, {"cap": 2, "by": "v"}], target=7)
    rows = [w for v in range(11) for w in run(v)]
    capped = [v for n, v in enumerate(rows) if rows[:n].count(v) < 2]
    assert project.column("v") == capped[:7]
    summary = project.run(target=None, run={"optimize": False})
    assert sum(stage["filtered"] for stage in summary["funnel"]) == summary["rows"]["filtered"]
    assert summary["funnel"][0]["in"] == 11 and summary["funnel"][-1]["in"] == len(rows)
