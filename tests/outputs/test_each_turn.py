"""`each_turn`: which of a conversation's messages end a line."""

import pytest

from tests.outputs.helpers import TIDES, assistant, system, user

EACH = {"path": "out/rows", "format": "chat", "each_turn": True}
EXAMPLE = [user("Is the sea wet?"), assistant("Yes.")]


def lines(project, split="train"):
    return [row["messages"] for row in project.rows(f"out/rows/{split}.jsonl")]


def test_every_reply_ends_a_line_that_has_all_before_it(project):
    project.input([{"turns": ["[[say a]]", "[[say b]]", "[[say a]]"], "tools": [TIDES], "n": 7}])
    project.run(output=EACH | {"system": "Be dry.", "columns": "n"})
    said = [each for word in "aba" for each in (user(f"[[say {word}]]"), assistant(word))]
    assert project.rows("out/rows/train.jsonl") == [
        {"messages": [system("Be dry."), *said[:end]], "tools": [TIDES], "n": 7}
        for end in (2, 4, 6)
    ]
    assert project.generated(output=EACH | {"each_turn": False}) == 0
    assert lines(project) == [said]


@pytest.mark.parametrize("messages", [None, "response_messages", "response_messages[1:]"])
def test_each_line_has_its_own_reasoning_and_no_earlier_one(project, messages):
    project.input([{"system": "Be dry.", "turns": ["[[say a]]"] * 3}])
    project.run(thinking=True)
    (thoughts,) = project.column("response_reasoning")
    assert len(set(thoughts)) == 3
    project.run(output=EACH | {"reasoning": True, "messages": messages})
    found = [[m["reasoning_content"] for m in line if len(m) > 2] for line in lines(project)]
    assert found == [[each] for each in thoughts]
    assert all("reasoning_content" in line[-1] for line in lines(project))


@pytest.mark.parametrize(
    "keys",
    [
        {"messages": [*EXAMPLE, user("{{ prompt }}")]},
        {
            "messages": [
                user("{{ shots[0].content }}"),
                assistant("{{ shots[1].content }}"),
                user("{{ prompt }}"),
            ]
        },
        {"messages": "shots + [{'role': 'user', 'content': prompt}]"},
        {
            "output": EACH
            | {"messages": [*EXAMPLE, user("{{ prompt }}"), assistant("{{ response }}")]}
        },
    ],
)
def test_a_few_shot_example_gets_no_line_though_the_answer_is_the_same(project, keys):
    project.input(EXAMPLE, "shots.jsonl")
    project.input(["[[say Yes.]]"])
    project.run(**{"tables": {"shots": "shots.jsonl"}, "output": EACH} | keys)
    assert lines(project) == [[*EXAMPLE, user("[[say Yes.]]"), assistant("Yes.")]]


def test_examples_in_the_rows_get_no_line_and_a_rows_history_gets_one(project):
    histories = [[*EXAMPLE, user(f"I sail at {hour}."), assistant("Noted.")] for hour in (6, 7)]
    project.input({"messages": [*each, user("Is that wise?")]} for each in histories)
    project.run(sampling={"temperature": 1, "n": 2}, output=EACH)
    found = lines(project)
    assert [len(line) for line in found] == [4, 6, 6, 4, 6, 6]
    assert [found[0], found[3]] == histories


def test_an_earlier_steps_answer_is_a_turn(project):
    project.input(["[[say Red.]]"])
    asked = [*EXAMPLE, user("{{ prompt }}"), assistant("{{ first }}"), user("[[say Blue.]]")]
    steps = [{"name": "first"}, {"name": "second", "messages": asked}]
    project.run(steps=steps, output=EACH | {"completion": "{{ second }}"})
    assert [line[-1]["content"] for line in lines(project)] == ["Red.", "Blue."]


def test_only_an_assistant_message_that_can_be_learned_ends_a_line(project):
    unwanted = assistant("Eh?") | {"weight": 0}
    said = [user("Hi"), unwanted, user("Hi"), assistant("Ho"), user("Bye")]
    barren = [[user("Anyone?")], [user("Hi"), unwanted], [assistant("Hello.")]]
    project.input({"said": each} for each in [said, *barren])
    project.run(steps=[{"keep": "true"}], output=EACH | {"messages": "said"})
    assert lines(project) == [said[:4]]
    assert ["no assistant message" in row["reason"] for row in project.rejected()] == [True] * 3


def test_a_conversations_lines_stay_in_one_split(project):
    project.input({"turns": [f"Question {n}", "Why?", "And so?"]} for n in range(30))
    project.run(output=EACH | {"split": {"valid": 0.3, "test": 0.3}})
    openings = [
        [line[0]["content"] for line in lines(project, s)] for s in ("train", "valid", "test")
    ]
    assert all(each.count(opening) == 3 for each in openings for opening in each)
    assert sum(map(len, openings)) == 90


def test_a_named_transcript_has_its_reasoning_though_a_judge_follows(project):
    project.input(["Hi"])
    talk = {"name": "talk", "turns": ["{{ prompt }}", "Why?"], "thinking": True}
    steps = [talk, {"name": "judge", "prompt": "{{ talk }}"}]
    output = {"messages": "talk_messages", "reasoning": True, "columns": ["talk_reasoning"]}
    project.run(steps=steps, output=EACH | output)
    written = project.rows(f"{EACH['path']}/train.jsonl")
    reasonings = [line["messages"][-1]["reasoning_content"] for line in written]
    assert reasonings == written[0]["talk_reasoning"]
