"""Whether an answer is whole. The same rules hold for a local model's, a server's and a stored one.

An answer is whole if its reasoning is split off, and it is not empty, cut or looping. A step then
checks it against its constraint.
"""

from __future__ import annotations

from dataclasses import replace

from pipeline.answers.loops import LEAST_TOKENS, has_loop
from pipeline.answers.reasoning import (
    CLOSING_MARKERS,
    THINK,
    find_marker,
    may_open_reasoning,
    split_reasoning,
)
from pipeline.records import Answer, Request, Score

# The commonest chat templates' tokens, which a server that does not know them leaves in the text.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|endoftext|>", "<|return|>")
_TURN_STARTS = ("<|im_start|>", "<|start_header_id|>", "<start_of_turn>")
_CHARACTERS_A_TOKEN = 6  # more than in most text, so that it counts too few tokens, if anything


def examined(answer: Answer, request: Request) -> Answer:
    """The answer without its reasoning, and with a `finish_reason` that says if it looped."""
    answer = split_reasoning(answer, request)
    if "<" in answer.text and answer.content is None and not request.constraint:
        answer = _within_its_turn(answer, request)
    if request.sampling.stop_repetition and _loops(answer, request):
        return replace(answer, finish_reason="repetition")
    return answer


def sure_beginning(text: str, request: Request, closing_tag: str = "") -> str:
    """As much of an unfinished answer as the examined one is sure to begin with.

    The rest is, or may become, a stop string, the end of a turn or half a character.
    """
    endings = [*request.sampling.stop, closing_tag]
    if not request.constraint:
        if may_open_reasoning(text):
            return ""
        endings += [*_TURN_ENDS, *CLOSING_MARKERS]
    text = text[: min(_start_of(ending, text) for ending in endings)]
    text = text.rstrip("\ufffdΣ")  # a sigma's lower case depends on what follows
    return text.rstrip() if closing_tag else text


def fault(answer: Answer, request: Request) -> str | None:
    """Why no part of an examined answer can be used, with the remedy."""
    if not answer.answered:
        ending = _ending(answer, request) if answer.is_truncated else "ended"
        return f"{ending} while still reasoning; {_remedy(answer, request)}"
    if request.constraint and answer.is_truncated:
        unmet = f"before the {request.constraint.kind} was complete"
        return f"{_ending(answer, request)} {unmet}; {_remedy(answer, request)}"
    if answer.stray_token:
        key = "sampling.stop" if request.model.url else "model.eos_tokens"
        return (
            f"the answer holds the control token {answer.stray_token}; to end it there, see {key}"
        )
    needs_text = not (request.constraint or answer.tool_calls or isinstance(request, Score))
    if needs_text and not answer.text.strip():
        advice = "see if sampling.stop ends it at once, or " if request.sampling.stop else ""
        return f"the answer is empty; {advice}reword the prompt"
    return None


def truncation(answer: Answer, request: Request) -> str:
    """What became of a truncated answer, with the remedy. It follows the answer's name."""
    verb = "was " if answer.finish_reason == "length" else ""
    return f"{verb}{_ending(answer, request)}; {_remedy(answer, request)}"


def _start_of(ending: str, text: str) -> int:
    """Where the text has it, or may be beginning to, or else the text's length."""
    if ending and ending in text:
        return text.index(ending)
    begun = (size for size in range(1, len(ending)) if text.endswith(ending[:size]))
    return len(text) - max(begun, default=0)


def _within_its_turn(answer: Answer, request: Request) -> Answer:
    ends = [find_marker(token, answer.text, request) for token in _TURN_ENDS]
    end = min((at for at in ends if at is not None), default=None)
    if end is not None:
        answer = replace(answer, text=answer.text[:end], finish_reason="stop")
    strays = _TURN_STARTS if answer.reasoning is None else (*_TURN_STARTS, THINK.close)
    for token in strays:
        if find_marker(token, answer.text, request) is not None:
            return replace(answer, stray_token=token)
    return answer


def _loops(answer: Answer, request: Request) -> bool:
    calls = "\n".join(call["name"] + call["arguments"] for call in answer.tool_calls or ())
    texts = [answer.reasoning or "", answer.beside_calls, calls]
    tokens = answer.completion_tokens
    if request.model.url:  # which need not say how many it wrote
        estimate = sum(map(len, texts)) // _CHARACTERS_A_TOKEN
        tokens = max(tokens, min(estimate, request.limit_of(answer)))
    return tokens > LEAST_TOKENS and any(map(has_loop, texts))


def _ending(answer: Answer, request: Request) -> str:
    if answer.finish_reason == "repetition":
        return "looped"
    if _filled_context(answer, request):
        return f"cut by the model's context, before max_tokens ({request.limit_of(answer)})"
    return f"cut at max_tokens ({request.limit_of(answer)})"


def _remedy(answer: Answer, request: Request) -> str:
    if answer.finish_reason == "repetition":
        return (
            "raise sampling.temperature or retries, or set sampling.stop_repetition: false "
            "if the repetition is meant"
        )
    if _filled_context(answer, request):
        return "shorten the prompt, or use a model with a longer context"
    if not answer.answered:
        return "raise max_tokens, or set a thinking budget"
    return "raise sampling.max_tokens and run again"


def _filled_context(answer: Answer, request: Request) -> bool:
    """A server's count is too loose to tell, and a constraint may end early for other reasons."""
    if request.model.url or request.constraint or answer.finish_reason != "length":
        return False
    return 0 < answer.completion_tokens < request.limit_of(answer)
