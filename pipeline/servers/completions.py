"""What is read of a chat completion. Servers leave out much that OpenAI's own types require."""

from __future__ import annotations

from pydantic import BaseModel, Field, JsonValue
from tokenizers.decoders import ByteLevel

from pipeline.records.requests import IMPOSSIBLE


class Alternative(BaseModel):
    token: str = ""
    logprob: float | None = None  # null stands for the logarithm of zero
    utf8: list[int] | None = Field(default=None, alias="bytes")
    id: int | None = None

    @property
    def text(self) -> str:
        if self.id is None or self.utf8 is not None:
            return self.token
        # mlx_lm.server gives an id, and the token as the vocabulary spells it: Ġbug or ▁bug.
        return (
            self.token.replace("▁", " ") if "▁" in self.token else ByteLevel().decode([self.token])
        )

    @property
    def data(self) -> bytes:
        """A token may be part of a character, which `text` cannot show."""
        return bytes(self.utf8) if self.utf8 else self.text.encode()

    @property
    def score(self) -> float:
        return IMPOSSIBLE if self.logprob is None else min(max(IMPOSSIBLE, self.logprob), 0.0)


class Position(Alternative):
    top_logprobs: list[Alternative] | None = None

    def taken(self, is_random: bool) -> Alternative:
        """mlx_lm.server names any of the alternatives, but a greedy request took the likeliest."""
        listed = [self, *([] if is_random else self.top_logprobs or [])]
        return max(listed, key=lambda token: token.score)


class Logprobs(BaseModel):
    content: list[Position] | None = None


class CalledFunction(BaseModel):
    name: str | None = None
    arguments: JsonValue = None  # text, by the standard


class ReturnedCall(BaseModel):
    id: str | None = None
    function: CalledFunction = CalledFunction()


class ContentPart(BaseModel):
    text: str = ""


class AssistantMessage(BaseModel):
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[ReturnedCall] | None = None
    # The standard has no field for reasoning, and servers use one of these two.
    reasoning: str | None = None
    reasoning_content: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content)
        return self.content or ""


class ChatChoice(BaseModel):
    message: AssistantMessage
    finish_reason: str | None = None
    logprobs: Logprobs | None = None


class TokenCounts(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class ChatCompletion(BaseModel):
    choices: list[ChatChoice] = Field(min_length=1)
    usage: TokenCounts | None = None
