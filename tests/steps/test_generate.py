import json

import pytest

from pipeline import JobError

SCORE = {
    "type": "object",
    "properties": {"why": {"type": "string"}, "score": {"type": "integer", "maximum": 5}},
    "required": ["why", "score"],
}
WARM = {"temperature": 1}


def test_the_smallest_job(project):
    project.input([{"id": "a1", "prompt": "Name a fruit. [[say A pear.]]"}])
    assert project.run()["state"] == "complete"
    assert project.rows() == [
        {
            "id": "a1",
            "prompt": "Name a fruit. [[say A pear.]]",
            "response": "A pear.",
            "_meta": {
                "id": "a1",
                "sample": 0,
                "source": {"file": "in.jsonl", "line": 1},
                "response": {"finish_reason": "stop", "prompt_tokens": 7, "completion_tokens": 2},
            },
        }
    ]


def test_every_row_sample_and_twin_step_draws_its_own(project):
    project.input(["same", "same"])
    steps = [{"name": name, "prompt": "{{ prompt }}"} for name in "ab"]
    project.run(steps=steps, sampling=WARM | {"n": 2})
    assert len({*project.column("a"), *project.column("b")}) == 8
    assert len({(meta["id"], meta["sample"]) for meta in project.column("_meta")}) == 4


def test_samples_of_a_row_share_its_random_examples(project):
    project.input([{"n": n} for n in range(50)], "seeds.jsonl")
    keys = {"tables": {"seeds": "seeds.jsonl"}, "prompt": "{{ seeds | sample(3) }}"}
    project.run(input={"repeat": 3}, sampling=WARM | {"n": 2}, **keys)
    assert (len(project.prompts()), len(set(project.prompts()))) == (6, 3)


def test_cut_text_is_kept_and_cut_json_fails(project):
    project.input(["[[long]]"])
    assert project.run(sampling={"max_tokens": 5})["truncated"] == 1
    assert project.rows()[0]["_meta"]["response"]["finish_reason"] == "length"
    assert project.run(schema=SCORE)["rows"]["failed"] == 1
    assert "max_tokens (5)" in project.rejected()[0]["reason"]


@pytest.mark.parametrize(
    ("constraint", "said", "reason"),
    [
        ({"schema": SCORE}, '{"why": "", "score": 6}', "breaks maximum at $.score"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "[1, 1] ", "uniqueItems"),
        ({"schema": {"type": "number"}}, "1e999", "not valid JSON"),
        ({"regex": "[0-9]+"}, "12a", "regex"),
        ({"choices": ["yes", "no"]}, "maybe", "choices"),
    ],
)
def test_an_invalid_answer_is_retried_only_when_that_can_help(project, constraint, said, reason):
    project.input([f"[[say {said}]]"])
    assert project.generated(**constraint) == 1
    assert project.generated(sampling=WARM, retries=3) == 4
    (rejected,) = project.rejected()
    assert reason in rejected["reason"]
    assert (rejected["answer"], rejected["step"], rejected["line"]) == (said, "response", 1)


def test_retry_failed_makes_new_attempts_that_later_runs_find(project):
    project.input([f"{n} [[flaky]]" for n in range(16)])
    failed = project.run(schema=SCORE, sampling=WARM, retries=0)["rows"]["failed"]
    assert failed and project.generated() == 0
    again = project.run(retry_failed=True)
    assert again["requests"]["generated"] == failed > again["rows"]["failed"]
    rows = project.rows()
    assert project.generated(target=99) == 0 and project.rows() == rows


def test_an_engine_error_is_stored_until_it_is_retried(project):
    project.input(["fine", "[[error]]"])
    assert [project.generated(), project.generated(), project.generated(retry_failed=True)] == [
        2,
        0,
        1,
    ]
    assert project.rejected()[0]["reason"] == "the fake engine refused it"


def test_a_schema_keeps_its_order_from_any_source(project, submitted):
    project.input([{"prompt": "p", "shape": SCORE, "text": json.dumps(SCORE)}])
    project.write("score.json", json.dumps(SCORE, indent=2))
    sources = [SCORE, "score.json", "shape", "{{ text }}", json.dumps(SCORE)]
    assert [project.generated(schema=source) for source in sources] == [1, 0, 0, 0, 0]
    assert list(json.loads(submitted[0][0].constraint.source)["properties"]) == ["why", "score"]
    assert set(project.rows()[0]["response"]) == {"why", "score"}


def test_a_pydantic_class_runs_its_validators(project):
    project.write(
        "shapes.py",
        "from pydantic import BaseModel, field_validator\n"
        "class Even(BaseModel):\n    n: int\n    @field_validator('n')\n"
        "    def even(cls, n):\n        assert n % 2 == 0, 'odd'\n        return n\n",
    )
    project.input(['[[say {"n": 2}]]', '[[say {"n": 3}]]'])
    project.run(schema="shapes:Even")
    assert project.column("response") == [{"n": 2}]
    assert "odd" in project.rejected()[0]["reason"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"schema": {"type": "text"}}, "schema: not a JSON Schema"),
        ({"schema": {"question": "string"}}, "fields go under"),
        ({"schema": {"$ref": "other.json"}}, "none is fetched"),
        ({"schema": "nowhere.json"}, "cannot read"),
        ({"schema": "nowhere:Class"}, "no module nowhere"),
        ({"choices": "yes, no"}, r"a list needs brackets: \[yes, no\]"),
        ({"schema": '{"type": "string", "type": "null"}'}, "'type' appears twice"),
        ({"regex": "("}, "not a regular expression"),
        ({"prompt": "{{ promt }}"}, r"job.yaml:5: prompt: promt is undefined; did you mean prompt"),
        ({"name": "prompt"}, "already has a column prompt; set name"),
        ({"model": "./nowhere"}, "no model folder"),
    ],
)
def test_a_wrong_job_generates_nothing(project, keys, message):
    project.input(["p"])
    with pytest.raises(JobError, match=message):
        project.run(**keys)
    assert not project.log.exists()


def test_turns_build_on_each_other(project, submitted):
    project.input([{"turns": ["one [[say 1]]", "two [[say 2]]"]}])
    project.run(system="Be brief.")
    (row,) = project.rows()
    assert row["response"] == ["1", "2"]
    contents = ["Be brief.", "one [[say 1]]", "1", "two [[say 2]]", "2"]
    assert [message["content"] for message in row["response_messages"]] == contents
    (first,), (second,) = submitted
    assert second.messages == row["response_messages"][:-1]
    assert (first.continues, second.continues) == (True, False) and second.priority > first.priority


def test_a_simulated_user_sees_the_history(project):
    project.input([{"topic": "tides"}])
    project.run(turns={"count": 2, "user": {"prompt": "{{ topic }}\n{{ history }}"}})
    asked, replied, asked_again, _ = (m["content"] for m in project.rows()[0]["response_messages"])
    history = f"tides\nuser: {asked}\n\nassistant: {replied}"
    assert project.prompts() == ["tides\n", asked, history, asked_again]


def test_reasoning_and_logprobs_have_their_places(project, submitted):
    project.input(["p"])
    project.run(thinking={"budget": 9}, sampling={"logprobs": True})
    (row,), request = project.rows(), submitted[0][0]
    assert (request.thinking, request.thinking_budget, request.sampling.logprobs) == (True, 9, 0)
    assert row["response_reasoning"].startswith("thinking") and row["_meta"]["response"]["logprobs"]


def test_only_the_authors_words_and_raw_prompts_are_trusted(project, submitted):
    project.input(["<|x|>"])
    project.run()
    project.run(model={"name": "./model", "chat_template": False})
    project.run(system="S", messages=[{"role": "user", "content": "<a>{{ prompt }}<b>"}])
    assert [block[0].trusted for block in submitted] == [
        (),
        ((0, 0, 5),),
        ((0, 0, 1), (1, 0, 3), (1, 8, 11)),
    ]


def test_batch_rows_bring_their_own_parameters(project):
    def request(name, **body):
        return {"custom_id": name, "body": {"messages": [{"role": "user", "content": "p"}], **body}}

    project.input([request("a", n=2, temperature=1), request("b", max_tokens=2), request("c", n=0)])
    project.run(output={"path": "out/rows.jsonl", "format": "openai-batch"})
    a, b, c = project.rows()
    assert len(a["response"]["body"]["choices"]) == 2
    assert b["response"]["body"]["choices"][0]["finish_reason"] == "length"
    assert c["custom_id"] == "c" and "n is wrong" in c["error"]["message"]


def test_a_lark_grammar_may_be_inline_or_in_a_file(project, submitted):
    lark = '// Tides\nstart: LEVEL " tide"\nLEVEL: "high" | "low"\n'
    project.input(["[[say low tide]]"])
    project.write("tide.lark", lark)
    sources = [lark, "tide.lark", 'start:"low tide"']
    assert [project.generated(grammar=source) for source in sources] == [1, 0, 1]
    assert submitted[0][0].constraint.source == lark


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("card.json", '{\n"type": "object",\n}', "not valid JSON.*line 3"),
        ("card.yaml", "type: thing", "not a JSON Schema"),
    ],
)
def test_a_flaw_in_a_schema_file_names_that_file(project, name, text, cause):
    project.input(["a"])
    project.write(name, text)
    with pytest.raises(JobError, match=f"schema: .*{name}: {cause}"):
        project.run(schema=name)
