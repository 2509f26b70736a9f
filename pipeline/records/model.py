"""The model that a request is for."""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit


@dataclass(frozen=True, slots=True)
class Model:
    """A job's model with every reference resolved, so that any machine loads the same one."""

    name: str  # a hub id, an absolute folder, or what its server calls it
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
    # A model on a server has its name and these, and none of the above.
    url: str | None = None
    key_env: str | None = None  # the variable that holds the API key; no record holds the key
    key_origin: str = field(default="", compare=False)  # where a job names that, for messages
    concurrency: int = 8
    timeout: float = 600.0  # seconds
    may_vary: bool = False  # whether its replies may name different models

    @property
    def host(self) -> str:
        """Of its server, with the port."""
        return urlsplit(self.url or "").netloc


@dataclass(frozen=True, slots=True)
class TimedModel(Model):
    """On a server that `pipeline bench --url` times. No job names it, and no answer is kept."""

    cache_salt: str = ""  # new for each timing, which then finds none of the last one's prompts


@dataclass(frozen=True, slots=True)
class Embedder(Model):
    """A sentence-transformers model. It has a name, a revision and `trust_remote_code`."""
