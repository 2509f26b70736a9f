"""Which answers of earlier releases would differ today, though their keys are the same."""

from pipeline.records import Answer, Request, Score
from pipeline.records.values import to_json
from pipeline.text.forms import AS_GIVEN
from pipeline.text.schemas.narrowed import was_narrowed
from pipeline.text.tokenizer import Tokenizer, tokenizer_of


def was_scored_after_space(score: Score) -> bool:
    """Until 0.3.0, a prompt kept the space at its end."""
    try:
        return bool(score.messages and tokenizer_of(score.model).split_at_answer(score)[1])
    except ValueError:  # it could not be scored now either
        return False


def would_change(request: Request, answer: Answer) -> bool:
    """For an answer of release 0.1.0."""
    rule = request.constraint
    if rule and rule.kind == "schema" and was_narrowed(rule.source):
        return True
    tokenizer = tokenizer_of(request.model)
    return _had_another_prompt(request, tokenizer) or _holds_markers(request, answer, tokenizer)


def _had_another_prompt(request: Request, tokenizer: Tokenizer) -> bool:
    template, controls = tokenizer.template, tokenizer.controls
    has_new_switch = template.thinking_switch not in (None, "enable_thinking")
    gained_spaces = controls.take_spaces and controls.are_hidden_in(
        to_json(tokenizer.guarded(request).messages)
    )
    return bool(
        template.is_processors
        or (request.thinking is not None and has_new_switch)
        or tokenizer.omissions.fit(request).form != AS_GIVEN
        or tokenizer.lost_parts(request)
        or gained_spaces
    )


def _holds_markers(request: Request, answer: Answer, tokenizer: Tokenizer) -> bool:
    markers, reasoning = tokenizer.markers, answer.reasoning
    if tokenizer.continues_reasoning(request) and reasoning is None:
        return True
    if reasoning and tokenizer.without_controls(reasoning, request) != reasoning:
        return True
    if reasoning == "" and markers.label and answer.text.startswith(f"{markers.label}\n"):
        return True
    tags = markers.tags if tokenizer.mentions_thinking else []
    stops = [tokenizer.decode([token]) for token in tokenizer.stop_tokens]
    return any(tag and tag in answer.text and not request.spells(tag) for tag in tags + stops)
