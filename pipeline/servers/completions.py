"""What is read of a reply. Servers leave out much that OpenAI's own types require."""

from __future__ import annotations

from pydantic import BaseModel, Field, JsonValue
from tokenizers.decoders import ByteLevel

from pipeline.records.requests import IMPOSSIBLE
from pipeline.servers.differences import ReasoningField, rows

_THOUGHT_PARTS = ("thinking", "reasoning")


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
    extra_content: dict[str, JsonValue] | None = None


class ContentPart(BaseModel):
    type: str = "text"
    text: str = ""
    thinking: str | list[ContentPart] = ""
    refusal: str = ""

    @property
    def thought(self) -> str:
        if isinstance(self.thinking, list):
            return "".join(part.text for part in self.thinking)
        return self.thinking or self.text


class AssistantMessage(BaseModel, extra="allow"):
    """The standard has no field for reasoning, so that is among the extra ones."""

    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[ReturnedCall] | None = None
    reasoning_details: JsonValue = None

    @property
    def parts(self) -> list[ContentPart]:
        if isinstance(self.content, list):
            return self.content
        return [ContentPart(text=self.content or "")]

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.type not in _THOUGHT_PARTS)

    @property
    def thought(self) -> str:
        for row in rows(ReasoningField):
            given = (self.model_extra or {}).get(row.field)
            if isinstance(given, str) and given.strip():
                return given.strip()
        return "".join(part.thought for part in self.parts if part.type in _THOUGHT_PARTS).strip()

    @property
    def refused(self) -> str:
        return self.refusal or "".join(part.refusal for part in self.parts)


class ChatChoice(BaseModel):
    message: AssistantMessage = AssistantMessage()  # a filtered reply may have none
    finish_reason: str | None = None
    logprobs: Logprobs | None = None


class TokenDetails(BaseModel):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class TokenCounts(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class ChatCompletion(BaseModel):
    choices: list[ChatChoice] = Field(min_length=1)
    usage: TokenCounts | None = None
    model: str | None = None
    system_fingerprint: str | None = None

    @property
    def choice(self) -> ChatChoice:
        return self.choices[0]

    @property
    def prompt_tokens(self) -> int:
        """A count that is below the cached tokens must have left those out."""
        usage = self.usage or TokenCounts()
        counted = usage.prompt_tokens or 0
        cached = (usage.prompt_tokens_details or TokenDetails()).cached_tokens or 0
        return counted + cached if cached > counted else counted

    @property
    def completion_tokens(self) -> int:
        return (self.usage or TokenCounts()).completion_tokens or 0

    @property
    def reasoning_tokens(self) -> int:
        usage = self.usage or TokenCounts()
        return (usage.completion_tokens_details or TokenDetails()).reasoning_tokens or 0


class ListedModel(BaseModel):
    id: str


class ModelList(BaseModel):
    data: list[ListedModel]
