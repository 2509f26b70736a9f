"""Which stored answer serves a request.

Requests that differ only in `max_tokens` write the same text, so the answer that was allowed the
most is stored under their shared `text_key`. An answer to a lower limit is stored beside it. Format
1 stored each answer under its request's own key, and those are still found.
"""

from __future__ import annotations

from dataclasses import replace

from pipeline.feedback.errors import PipelineError
from pipeline.records import Answer, Model, Request, Score, keys
from pipeline.records.requests import MAX_TOKEN_COUNT
from pipeline.store import Answers, StoredRecord

# Marks a score for which a space at the prompt's end, if there was one, went with the answer.
_SPACE_IS_SCORED = "space_is_scored"


class StoredAnswers:
    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._without_tokenizer: set[Model] = set()

    def find(self, request: Request) -> Answer | None:
        """Its answer, or else an unfinished one to go on from."""
        records = self._answers.get_either(request.key, request.text_key)
        format_1 = _of_format_1(request, records.get(request.key))
        record = records.get(request.text_key)
        if not record:
            return format_1
        if format_1 and format_1.finish_reason != "error":  # or else a retry may have replaced it
            return format_1
        limit = request.token_limit(reasons="reasoning" in record)
        if record["max_tokens"] != limit:
            record = self._answers.get(_key_for_limit(request.text_key, limit)) or record
        is_marked = record.pop(_SPACE_IS_SCORED, False)
        if not is_marked and self._has_space_to_score(request):
            return None
        return _under_limit(request, record, limit) or format_1

    def _has_space_to_score(self, request: Request) -> bool:
        """Release 0.2.0 left a space at the end of a prompt there, and so scored wrongly."""
        if not isinstance(request, Score) or request.model.url or not request.messages:
            return False
        if request.model in self._without_tokenizer:
            return False
        from pipeline.text.tokenizer import tokenizer_of  # seconds to import

        try:
            _, space = tokenizer_of(request.model).split_at_answer(request)
        except PipelineError:  # a finished job needs no model, so its files may be gone
            self._without_tokenizer.add(request.model)
            return False
        except ValueError:  # it could not be scored now either
            return False
        return bool(space)

    def save(self, answered: list[tuple[Request, Answer]]) -> None:
        records = [(request.text_key, _record(request, answer)) for request, answer in answered]
        if not self._answers.add(records):
            for key, record in records:
                self._replace(key, record)

    def _replace(self, key: str, record: StoredRecord) -> None:
        limit = record["max_tokens"]
        other = self._answers.get(key) or record
        if other["max_tokens"] == limit and _says_less(record, other):
            return
        if other["max_tokens"] > limit:
            key = _key_for_limit(key, limit)
        elif other["max_tokens"] < limit:
            self._answers.put(_key_for_limit(key, other["max_tokens"]), other)
        self._answers.put(key, record)


def _says_less(record: StoredRecord, other: StoredRecord) -> bool:
    """Rows that share an answer may abandon it at different places, or one of them not at all."""
    if record.get("finish_reason") not in ("abandoned", "unfinished"):
        return False
    # One that looped is being continued, and would be for ever if this did not replace it.
    has_ended = other.get("finish_reason", "stop") in ("stop", "length", "abandoned")
    return has_ended and other.get("completion_tokens", 0) > record.get("completion_tokens", 0)


def _of_format_1(request: Request, record: StoredRecord | None) -> Answer | None:
    if not record:
        return None
    answer = Answer(request.key, **record)
    # It was cut at the default of its day, and has no token ids to go on from.
    if answer.finish_reason == "length" and request.sampling.max_tokens is None:
        return None
    return answer


def _under_limit(request: Request, record: StoredRecord, limit: int) -> Answer | None:
    """What a stored answer is worth to a request whose limits may be other than its own."""
    stored_limit = record.pop("max_tokens")
    del record["row"]
    for count in "prompt_tokens", "completion_tokens":
        if not 0 <= record.get(count, 0) <= MAX_TOKEN_COUNT:  # release 0.2.0 believed any server
            del record[count]
    answer = Answer(request.key, **record)
    if answer.finish_reason == "repetition" and not request.sampling.stop_repetition:
        return _to_continue(answer) if answer.completion_tokens < limit else None
    if answer.finish_reason == "abandoned" and answer.completion_tokens <= limit:
        is_doomed = request.doom and request.doom.is_met(answer.text, answer.completion_tokens)
        return answer if is_doomed else _to_continue(answer)
    if stored_limit == limit:
        return answer
    if answer.finish_reason == "error" or answer.completion_tokens > limit:
        return None
    if request.model.url:  # which cannot go on from a cut, and may not have counted its tokens
        fits = answer.completion_tokens or stored_limit < limit
        return answer if answer.finish_reason == "stop" and fits else None
    was_cut = answer.finish_reason == "length" and answer.completion_tokens == stored_limit
    return _to_continue(answer) if was_cut else answer


def _to_continue(answer: Answer) -> Answer | None:
    if not answer.tokens:
        return None
    return replace(answer, finish_reason="unfinished", text="", logprobs=None)


def _record(request: Request, answer: Answer) -> StoredRecord:
    record = keys.changed_fields(answer)
    del record["key"]
    record["max_tokens"] = request.limit_of(answer)
    record["row"] = request.row
    if isinstance(request, Score) and not request.model.url:
        record[_SPACE_IS_SCORED] = True
    return record


def _key_for_limit(text_key: str, max_tokens: int) -> str:
    return keys.digest([text_key, max_tokens])
