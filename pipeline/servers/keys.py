"""A server's API key: read from its variable, and taken out of whatever the server sends back."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from pipeline.feedback.errors import JobError
from pipeline.records import Model

HIDDEN = "[key]"
_TELLING = 8  # characters in a row that show a word to be part of the key
_PLACEHOLDER = re.compile(r".{0,7}|[A-Za-z]{0,15}|lm-studio")  # or "ollama": answers may say it


class ApiKey:
    """Empty for a model that names no variable."""

    def __init__(self, model: Model) -> None:
        """Raises `JobError`."""
        self._text = os.environ.get(model.key_env, "").strip() if model.key_env else ""
        if model.key_env and not re.fullmatch("[ -~]+", self._text):
            fault = "holds characters that no key has" if self._text else "is not set"
            raise JobError(
                f"{model.key_origin}: the environment variable {model.key_env} {fault}. "
                f"It should hold the API key for {model.host}."
            )

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._text}"} if self._text else {}

    def out_of_reply(self, body: bytes) -> bytes:
        if _PLACEHOLDER.fullmatch(self._text):
            return body
        in_json = re.escape(self._text).replace("/", r"\\?/")
        return re.sub(in_json.encode(), HIDDEN.encode(), body)

    def out_of_error(self, message: str) -> str:
        """Servers quote a key whole, cut short, or with stars in its middle."""
        if not (key := self._text):
            return message
        parts = {key[at : at + _TELLING] for at in range(len(key) - _TELLING + 1)} | {"***"}
        words = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", HIDDEN, message).split()
        return " ".join(HIDDEN if any(part in word for part in parts) else word for word in words)


def check_keys(models: Iterable[Model]) -> None:
    """Raises `JobError` if a variable that one of them names holds no key."""
    for model in models:
        ApiKey(model)
