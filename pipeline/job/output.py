"""The dataset that a job writes."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pipeline.job.fields import (
    Fraction,
    JobPath,
    Number,
    Section,
    Text,
    listed,
)

Names = Annotated[list[Text], BeforeValidator(listed, json_schema_input_type=str | list[str])]
Messages = list[dict[str, object]] | Text
Format = Literal["jsonl", "parquet", "chat", "preference", "openai-batch"]

_SUFFIXES: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
FORMAT_KEYS = {
    "chat": {"system", "prompt", "completion", "messages", "reasoning", "reasoning_field"},
    "preference": {"system", "prompt", "completion", "score", "margin", "by", "conversational"},
}


class Split(Section):
    """The shares held out of `train`."""

    valid: Fraction = 0.0
    test: Fraction = 0.0
    by: Text | None = None
    """An expression. Rows with the same value share a split; by default, those of one input row."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.valid + self.test >= 1:
            raise ValueError("valid and test leave nothing to train on")
        return self


class Output(Section):
    """The dataset to write."""

    path: JobPath
    format: Format = "jsonl"
    """By default, the path's extension decides."""
    columns: Names | None = None
    """The columns to write."""
    split: Split | None = None
    system: str | None = None
    prompt: Text | None = None
    completion: Text | None = None
    messages: Messages | None = None
    """For chat: templated messages, or an expression that gives a list."""
    reasoning: bool | Text = False
    """For chat: true for the step's own reasoning, or a template."""
    reasoning_field: Text = "reasoning_content"
    """The message field that holds the reasoning, or `inline`."""
    score: Text | None = None
    """For preference: the expression that ranks a group."""
    margin: Annotated[Number, Field(ge=0)] = 0.0
    """For preference: the least gap between the two scores."""
    by: Text | None = None
    """For preference: an expression that names a row's group."""
    conversational: bool | None = None
    """For preference: lists of messages in place of texts. By default, if text would lose any."""

    @property
    def is_folder(self) -> bool:
        return self.path.suffix.lower() not in _SUFFIXES

    @property
    def run_folder(self) -> Path:
        """Where the checkpoint, log and report of this output live."""
        return self.path.with_name(f"{self.path.name if self.is_folder else self.path.stem}.run")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.path.name:
            raise ValueError(f"{self.path} cannot be an output")
        suffix = self.path.suffix.lower()
        if "format" not in self.model_fields_set:
            if self.is_folder and suffix[1:].isalpha():
                raise ValueError(f"cannot write {suffix} files; end the path in .jsonl or .parquet")
            self.format = _SUFFIXES.get(suffix, "jsonl")
        if self.by and self.split and self.format != "preference":
            self.split.by, self.by = self.by, None
            self.model_fields_set.discard("by")
        self._check_format_keys()
        if not self.is_folder:
            if self.split or self.format in FORMAT_KEYS:
                cause = "split" if self.split else f"format {self.format}"
                raise ValueError(f"{cause} writes a folder; take {suffix} off the path")
            if (self.format == "parquet") != (suffix == ".parquet"):
                raise ValueError(f"format {self.format} cannot go in a {suffix} file")
        return self

    def _check_format_keys(self) -> None:
        foreign = self.model_fields_set - FORMAT_KEYS.get(self.format, set())
        for name, keys in FORMAT_KEYS.items():
            if stray := sorted(foreign & keys):
                raise ValueError(f"{stray[0]} goes with format {name}, not {self.format}")
        if self.messages and (self.prompt or self.completion):
            raise ValueError("give messages, or prompt and completion, not both")
        if self.format == "preference" and not self.score:
            raise ValueError("format preference needs score, the expression that ranks a group")
