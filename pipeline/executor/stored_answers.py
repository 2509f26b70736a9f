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
        if format_1 and format_1.finish_reason != "error":  # or else a retry may have replaced it
            if not self._was_made_wrongly(request, format_1):
                return format_1
            format_1 = None
        if not (record := records.get(request.text_key)):
            return format_1
        limit = request.token_limit(reasons="reasoning" in record)
        if record["max_tokens"] != limit:
            record = self._answers.get(_key_for_limit(request.text_key, limit)) or record
        is_older_score = _is_local_score(request) and not record.pop(_SPACE_IS_SCORED, False)
        if is_older_score and self._was_made_wrongly(request, None):
            return None
        return _under_limit(request, record, limit) or format_1

    def _was_made_wrongly(self, request: Request, format_1: Answer | None) -> bool:
        """Release 0.1.0 rendered some prompts wrongly, and left some reasoning in answers. It and
        0.2.0 scored an answer wrongly after a space."""
        from pipeline.text import corrections  # seconds to import

        if request.model in self._without_tokenizer:
            return False
        try:
            if isinstance(request, Score) and corrections.was_scored_after_space(request):
                return True
            return format_1 is not None and corrections.would_change(request, format_1)
        except PipelineError:  # a finished job needs no model, so its files may be gone
            self._without_tokenizer.add(request.model)
            return False

    def save(self, answered: list[tuple[Request, Answer]]) -> None:
        records = [(request.text_key, _record(request, answer)) for request, answer in answered]
        if not self._answers.add(records):
            for key, record in records:
                self._replace(key, record)

    def _replace(self, key: str, record: StoredRecord) -> None:
        limit = record["max_tokens"]
        other = self._answers.get(key) or record
        if other["max_tokens"] > limit:
            key = _key_for_limit(key, limit)
        elif other["max_tokens"] < limit:
            self._answers.put(_key_for_limit(key, other["max_tokens"]), other)
        self._answers.put(key, record)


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
    if _is_local_score(request):
        record[_SPACE_IS_SCORED] = True
    return record


def _is_local_score(request: Request) -> bool:
    return isinstance(request, Score) and not request.model.url


def _key_for_limit(text_key: str, max_tokens: int) -> str:
    return keys.digest([text_key, max_tokens])
