"""What the function of a `python` step may yield and raise."""

from __future__ import annotations


class Ask:
    """A question for the model, which a `python` step yields.

        answer = yield pipeline.Ask(f"Define {row['word']}.", sampling={"max_tokens": 40})

    `prompt` is plain text, and not a template. `keys` are those of a generating step, and the
    answer is what that step's column would hold. The questions of a list are asked side by side.
    """

    def __init__(self, prompt: str | None = None, **keys: object) -> None:
        self.keys = keys if prompt is None else {"prompt": prompt, **keys}


class Drop(Exception):
    """Filters the row. Its message is the reason that rejected.jsonl gives."""
