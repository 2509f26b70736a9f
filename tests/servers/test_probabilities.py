"""`probabilities`, from the alternatives that a server lists."""

import pytest

from pipeline import RunError
from tests.servers.mock import completion, error, position

LABELS = ["billing", "bug", "other"]


def masses(project, **keys):
    """What each choice got of the model's whole distribution."""
    project.run(probabilities=True, **keys)
    meta = project.column("_meta")[0]["response"]
    return [share * meta["mass"] for share in meta["probabilities"].values()]


@pytest.mark.parametrize(
    ("choices", "positions", "expected"),
    [
        # Spellings add up, and other words count for nothing.
        (
            LABELS,
            [{"bug": 0.4, " Bug": 0.2, "other": 0.1, "The": 0.1, "bugle": 0.1}],
            [0, 0.6, 0.1],
        ),
        # The written choice goes through all its tokens.
        (LABELS, [{"bill": 0.8, "bug": 0.2}, {"ing": 0.5, "s": 0.5}], [0.4, 0.2, 0]),
        # What would have followed another token is unknown.
        (LABELS, [{"Sure": 0.5, "oth": 0.3, "b": 0.2}], [0.1, 0.1, 0.3]),
        (LABELS, [{"bug": 0.6, "b": 0.3}], [0.3, 0.6, 0]),
        (LABELS, [{"\n": 0.5, "bug": 0.25}, {"other": 1.0}], [0, 0.25, 0.5]),
        # One that begins another counts only where it ends.
        (["1", "10"], [{"1": 1.0}, {"<|im_end|>": 0.4, "0": 0.3, ".": 0.1, "2": 0.2}], [0.5, 0.3]),
        (["US", "us"], [{"US": 0.5, "us": 0.2, "Us": 0.2}], [0.6, 0.3]),
    ],
)
def test_a_choice_gets_the_tokens_that_spell_it(project, server, choices, positions, expected):
    text = "".join(next(iter(each)) for each in positions)
    server.script(completion(text, logprobs=[position(each) for each in positions]))
    assert masses(project, choices=choices) == pytest.approx(expected)
    assert project.column("response") == [choices[expected.index(max(expected))]]
    assert server.bodies[0]["top_logprobs"] == 20 and "response_format" not in server.bodies[0]


def test_mlx_lm_server_lists_fewer_tokens_and_spells_them_as_the_vocabulary_does(project, server):
    first, second = position({"Ġother": 0.2, "Ġbill": 0.8}), position({"ing": 1.0})
    for entry in first, second, *first["top_logprobs"], *second["top_logprobs"]:
        entry["id"] = 1
    refusal = 400, {"error": "top_logprobs must be at most 11"}, {}
    server.script(refusal, completion(" billing", logprobs=[first, second]))
    assert masses(project, choices=LABELS) == pytest.approx([0.8, 0, 0.2])
    assert server.bodies[1]["top_logprobs"] == 10


def test_choices_are_scored_after_the_reasoning(project, server):
    tokens = [{"<think>": 1.0}, {"bug": 1.0}, {"</think>": 1.0}, {"bug": 0.7, "other": 0.3}]
    server.script(completion("bug", reasoning="bug", logprobs=[*map(position, tokens)]))
    assert masses(project, choices=LABELS, thinking=True) == pytest.approx([0, 0.7, 0.3])
    assert project.column("response_reasoning") == ["bug"]


@pytest.mark.parametrize(
    ("reply", "message", "requests"),
    [
        (completion("bug"), "returns no top_logprobs", 2),
        (
            completion("bug", logprobs=[{"token": "bug", "logprob": -1}]),
            "returns no top_logprobs",
            2,
        ),
        (completion(None, "length", reasoning="Hmm"), "set thinking: true", 1),
    ],
)
def test_a_reply_that_cannot_be_scored_stops_the_run(project, server, reply, message, requests):
    project.input(list("abc"))
    server.reply = lambda body: reply
    with pytest.raises(RunError, match=message):
        masses(project, choices=LABELS, model=server.model | {"concurrency": 1})
    assert len(server.bodies) == requests and project.status()["rows"]["failed"] == 0


def test_a_server_that_refuses_top_logprobs_stops_the_run(project, server):
    server.reply = lambda body: error(400, "logprobs are not supported with this model")
    with pytest.raises(RunError, match="probabilities needs"):
        masses(project, choices=LABELS)
