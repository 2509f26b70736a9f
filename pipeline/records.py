"""The plain values that cross layers: rows in, requests to the engine, answers back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Row:
    """One input row, or the place of one that could not be read."""

    columns: dict[str, Any]
    file: str
    line: int
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Model:
    """A job's model with every reference resolved, so that any machine loads the same one."""

    name: str  # a hub id or an absolute folder
    revision: str | None = None  # the commit, for a hub id
    fingerprint: str = ""  # of the weights and the adapter, wherever they are kept
    adapter_path: str | None = None
    trust_remote_code: bool = False
    dtype: str | None = None
    chat_template: str | Literal[False] | None = None  # Jinja source; None is the model's own
    template_args: str = "{}"  # JSON, which keeps the record hashable
    eos_tokens: tuple[str | int, ...] = ()
    kv_bits: int | None = None
    kv_group_size: int = 64
    quantized_kv_start: int = 0
    max_kv_size: int | None = None


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one answer's tokens are chosen. The defaults turn each option off."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None  # how many alternatives to report beside each token
    max_tokens: int = 512
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Constraint:
    """What an answer must match. `source` is JSON for `schema` and `choices`."""

    kind: Literal["schema", "regex", "choices", "grammar"]
    source: str
    origin: str = field(default="", compare=False)  # where a job gives it, for messages


@dataclass(frozen=True, slots=True)
class Request:
    """One answer to generate. A last `assistant` message is continued."""

    key: str
    model: Model
    messages: list[Message]
    sampling: Sampling = Sampling()
    seed: int = 0  # 64 bits, different for each row, sample and attempt
    constraint: Constraint | None = None
    tools: list[dict[str, Any]] | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None
    # (message, start, end) of the text that the job's author wrote. Chat-control tokens are
    # honoured there, and are plain text everywhere else.
    trusted: tuple[tuple[int, int, int], ...] = ()
    priority: int = 0  # higher goes first
    continues: bool = False  # a later request will begin the same way, so the KV is worth keeping

    @property
    def prefilled(self) -> bool:
        return bool(self.messages) and self.messages[-1].get("role") == "assistant"


@dataclass(frozen=True, slots=True)
class Answer:
    """A request's raw result. With `finish_reason` "error", only `error` has meaning."""

    key: str
    text: str = ""
    finish_reason: Literal["stop", "length", "error"] = "stop"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning: str | None = None
    answered: bool = True  # false when it ended while still reasoning
    logprobs: list[dict[str, Any]] | None = None  # OpenAI's shape
    error: str | None = None


@dataclass(slots=True)
class Usage:
    """An engine's running totals."""

    prompt: int = 0
    prompt_computed: int = 0
    completion: int = 0
    drafted: int = 0
    draft_accepted: int = 0
    steps: int = 0
    rounds: dict[int, int] = field(default_factory=dict)  # tokens kept in a round -> how often
    peak_memory_bytes: int = 0
    memory_budget_bytes: int = 0
    kv_bytes_per_token: int = 0  # of the costliest model loaded so far


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """What an engine is started with. None means measure it, or take the safe default."""

    models: tuple[Model, ...]  # in the order of first use
    constraints: tuple[tuple[Model, Constraint], ...] = ()  # compiled at the start, to fail early
    batch_size: int | None = None
    prefill_step: int | None = None
    attention: Literal["auto", "shared", "fused"] = "auto"
    memory: int | float | None = None  # bytes, or a float share of the device
    speculate: Literal["auto", "off", "ngram", "draft"] = "auto"
    draft: Model | None = None
    block_size: int | None = None
    prefix_folder: str | None = None  # where long prefixes are kept between runs
    prefix_folder_bytes: int = 2 * 1024**3
    prefix_files: tuple[str, ...] = ()  # written by `pipeline cache`
    gpu_fault: bool = False  # the engine before this one died of one


class Engine(Protocol):
    """Generates in the calling thread. Built from `EngineSettings`, which loads the first model.

    Building raises `JobError` for a model or constraint that cannot work. A request that cannot
    work comes back as an error answer.
    """

    @property
    def usage(self) -> Usage: ...

    @property
    def pending(self) -> int:
        """How many requests are submitted and not yet answered."""

    def submit(self, requests: list[Request]) -> None:
        """Queue requests. Those given together are sorted and grouped by prefix together."""

    def cancel(self, keys: list[str]) -> None: ...

    def step(self) -> list[Answer]:
        """Do one bounded piece of work, and return the answers that it finished."""

    def running(self) -> list[str]:
        """The keys of the requests that the next step may touch."""

    def notices(self) -> list[str]:
        """What the user should be told, since the last call."""
