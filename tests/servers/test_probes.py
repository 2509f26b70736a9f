"""Servers that cut a prompt, or do not sample, and do not say so."""

import pytest

from pipeline import RunError
from tests.servers.mock import completion, named, prompt_of

CONTEXT = 4096
STORY = "It begins at a harbour, where a boat waits for the tide to turn."
SAMPLES = {"temperature": 1, "n": 4}


def words(messages):
    return sum(len(message["content"].split()) for message in messages)


def characters(messages):
    return sum(len(message["content"]) for message in messages)


def ollama(count=words):
    """Drops the oldest turns that do not fit, and then cuts the last to half the context."""

    def reply(body):
        messages = body["messages"]
        while len(messages) > 1 and count(messages) > CONTEXT:
            messages = messages[1:]
        tokens = count(messages) if count(messages) <= CONTEXT else CONTEXT // 2 + 2
        return completion("A guess.", usage=(tokens, 3))

    return reply


def conversation(*lengths):
    roles = ["user", "assistant"] * len(lengths)
    turns = zip(roles, lengths, strict=False)
    return {"messages": [{"role": role, "content": "word " * length} for role, length in turns]}


@pytest.mark.parametrize(
    ("count", "whole", "cut"),
    [
        (words, "word " * 4000, "word " * 4200),
        (words, "a " * 4000, "a " * 4200),
        (characters, "潮" * 4000, "潮" * 4200),
        (words, conversation(3000, 5, 5), conversation(5000, 5, 5)),
    ],
    ids=["words", "letters", "chinese", "turns"],
)
def test_a_row_whose_prompt_was_cut_fails(project, server, count, whole, cut):
    project.input([whole, cut])
    server.reply = ollama(count)
    assert project.run()["rows"]["kept"] == 1
    assert project.column("_meta")[0]["response"]["prompt_tokens"] > 3000
    assert "dropped part of the prompt" in project.rejected()[0]["reason"]
    assert project.generated() == 1  # the context may have been raised


def test_one_dropped_turn_is_found_on_a_server_that_is_known_for_it(project, server):
    project.input([conversation(200, 2000, 2000)])
    server.reply = lambda body: named("m", ollama()(body), system_fingerprint="fp_ollama")
    assert project.run()["rows"]["failed"] == 1


@pytest.mark.parametrize("usage", [None, (0, 0), (20, 5), (500, 5)])
@pytest.mark.parametrize("row", ["word " * 5000, conversation(5000, 5, 5)], ids=["one", "turns"])
def test_a_made_up_count_fails_no_row(project, server, usage, row):
    project.input([row])
    server.reply = lambda body: completion("Fine.", usage=usage)
    assert project.run()["rows"]["kept"] == 1


def test_a_cached_beginning_that_is_not_counted_fails_no_row(project, server):
    project.input(["word " * 200])
    server.reply = lambda body: completion("Fine.", usage=(words(body["messages"][1:]), 3))
    assert project.run(system="Rules. " * 5000)["rows"]["kept"] == 1


def test_a_script_with_long_tokens_costs_one_more_request_in_all(project, server):
    project.input([f"{number} " + "достопримечательность " * 500 for number in range(5)])
    server.reply = ollama()
    assert project.run(model=server.model | {"concurrency": 1})["rows"]["kept"] == 5
    assert len(server.bodies) == 6


def test_such_a_script_hides_no_cut_in_another(project, server):
    project.input(["достопримечательность " * 500, "word " * 4200])
    server.reply = ollama()
    assert project.run(model=server.model | {"concurrency": 1})["rows"]["failed"] == 1


def test_a_server_that_gives_one_text_for_every_seed_stops_the_run(project, server):
    project.input(list("abcdef"))
    server.reply = lambda body: completion(f"{prompt_of(body)}: {STORY}")
    with pytest.raises(RunError, match="same text for every seed"):
        project.run(sampling=SAMPLES)


def test_a_task_with_one_right_answer_may_have_equal_samples(project, server):
    project.input(list("abcdef"))
    server.reply = lambda body: completion(
        STORY if len(prompt_of(body)) == 1 else str(body["seed"])
    )
    assert project.run(sampling=SAMPLES)["rows"]["kept"] == 24
    assert len(server.bodies) == 24 + 3
