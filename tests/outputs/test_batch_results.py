from pipeline.outputs import DatasetInfo, OutputRow
from pipeline.records import Model
from tests.outputs.helpers import load, write

LOGPROBS = [
    {"token": "né", "logprob": -2.0, "top_logprobs": [{"token": "a", "logprob": -0.5}]},
    {"token": "\ufffd", "logprob": -1.0},
]


def sample(url, body, text="x", finish_reason="stop", **columns):
    meta = {"finish_reason": finish_reason, "prompt_tokens": 5, "completion_tokens": 2}
    row = {"custom_id": "a", "url": url, "body": body, "response": text, **columns}
    return OutputRow(row | {"_meta": {"id": "a", "response": meta | {"logprobs": LOGPROBS}}})


def bodies(tmp_path, *samples):
    write(tmp_path / "a.jsonl", samples, format="openai-batch")
    return [line["response"]["body"] for line in load(tmp_path / "a.jsonl")]


def test_batch_results_gather_samples_and_include_errors(tmp_path):
    token = {"token": "x", "logprob": -1.0}
    usage = {"finish_reason": "length", "prompt_tokens": 5, "completion_tokens": 2}
    usage["logprobs"] = [token | {"top_logprobs": [token]}]
    rows = [
        OutputRow({"custom_id": "a", "response": text, "_meta": {"id": "a", "response": usage}})
        for text in ("x", "y")
    ]
    rows.append(OutputRow({"custom_id": "b", "_meta": {"id": "b"}}, error="too long"))
    write(tmp_path / "a.jsonl", rows, DatasetInfo(models=[Model("org/m")]), format="openai-batch")
    good, bad = load(tmp_path / "a.jsonl")
    body = good["response"]["body"]
    assert (good["custom_id"], good["error"], body["model"]) == ("a", None, "org/m")
    assert [(c["index"], c["message"]["content"]) for c in body["choices"]] == [(0, "x"), (1, "y")]
    assert body["usage"] == {"prompt_tokens": 5, "completion_tokens": 4, "total_tokens": 9}
    token["bytes"] = None
    assert body["choices"][0]["logprobs"]["content"] == [token | {"top_logprobs": [token]}]
    assert (bad["custom_id"], bad["response"], bad["error"]["message"]) == ("b", None, "too long")


def test_a_completion_has_text_and_columns_of_logprobs(tmp_path):
    samples = (sample("/v1/completions", {"prompt": "Once"}, text) for text in "xy")
    (body,) = bodies(tmp_path, *samples)
    assert (body["object"], body["usage"]["total_tokens"]) == ("text_completion", 9)
    assert body["choices"][1] == {
        "index": 1,
        "text": "y",
        "finish_reason": "stop",
        "logprobs": {
            "tokens": ["né", "\ufffd"],
            "token_logprobs": [-2.0, -1.0],
            "top_logprobs": [{"a": -0.5, "né": -2.0}, {"\ufffd": -1.0}],
            "text_offset": [4, 6],
        },
    }


def test_a_response_has_output_items_and_a_line_for_each_sample(tmp_path):
    request = {"input": "Hi", "instructions": "Be brief.", "temperature": 0}
    whole, cut = bodies(
        tmp_path,
        sample("/v1/responses", request, "x", response_reasoning="Hm."),
        sample("/v1/responses", request, "y", "length"),
    )
    reasoning, message = whole["output"]
    assert reasoning["content"] == [{"type": "reasoning_text", "text": "Hm."}]
    (text,) = message["content"]
    assert (message["type"], text["type"], text["text"]) == ("message", "output_text", "x")
    assert [token["bytes"] for token in text["logprobs"]] == [[110, 195, 169], []]
    assert (whole["object"], whole["status"]) == ("response", "completed")
    assert (whole["instructions"], whole["temperature"], whole["tools"]) == ("Be brief.", 0, [])
    assert (whole["usage"]["input_tokens"], whole["usage"]["output_tokens"]) == (5, 2)
    assert cut["status"] == "incomplete" and cut["id"] != whole["id"]
    assert cut["incomplete_details"] == {"reason": "max_output_tokens"}


def test_the_url_of_a_row_that_is_no_request_names_no_endpoint(tmp_path):
    (body,) = bodies(tmp_path, sample("https://example.org/survey/responses", "A page's text"))
    assert body["object"] == "chat.completion"
