"""The longest line of a `chat` or `preference` dataset, in tokens as its trainer counts them."""

from __future__ import annotations

import heapq
import json
import string
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.feedback.errors import PipelineError
from pipeline.feedback.summary import LongestLine
from pipeline.feedback.wording import public_name
from pipeline.steps.base import Context
from pipeline.system.encoding import is_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MEASURED_FORMATS = ("chat", "preference")
COUNTED_BYTES = 8 * 2**20  # of a larger dataset, only the lines that are likeliest to be longest

_BATCH = 256
_WORDS = (string.ascii_letters + " ").encode()
_BYTES_A_TOKEN = 4  # in words. Digits, signs and other scripts take about a token a byte.
# With one of these in its vocabulary, mlx-lm renders a model's template with `enable_thinking`.
_THINKING_TOKENS = ("<think>", "<longcat_think>", "<|think:start|>", "<|channel>")

Line = dict[str, Any]


class _Uncounted(Exception):
    """Why no figure can be given."""


def load_tokenizer(context: Context) -> None:
    """Take the seconds now that `longest_line` would take, if an output is going to need it."""
    if any(output.format in MEASURED_FORMATS for output in context.job.outputs):
        with suppress(_Uncounted):
            _tokenizer(context)


def longest_line(
    context: Context, output_format: str, files: Sequence[Path], has_images: bool
) -> LongestLine:
    """It is read from the files that were written, as the trainer will read it.

    An image's tokens depend on how the trainer's processor is set, so only the text is counted.
    """
    lines, total = _likeliest(files)
    is_chat = output_format == "chat"
    found = LongestLine(
        tokens=None,
        model=None,
        counted=0,
        lines=total,
        trainer="mlx_lm.lora" if is_chat else "DPOTrainer",
        unknown=None,
    )
    if has_images:
        found["images"] = _most_images(files)
        found["trainer"] = "mlx_vlm.train" if is_chat else found["trainer"]
    try:
        name, tokenizer = _tokenizer(context)
        lengths = _of_chats(tokenizer, lines) if is_chat else _of_pairs(tokenizer, lines)
        return found | {"tokens": max(lengths), "model": name, "counted": len(lines)}
    except _Uncounted as error:
        return found | {"unknown": str(error)}


def _likeliest(files: Sequence[Path]) -> tuple[list[Line], int]:
    """The lines to count, and how many there are in all."""
    held: list[tuple[float, bytes]] = []  # a heap, by a guess at each line's tokens
    size = 0
    total = 0
    for path in files:
        with path.open("rb") as file:
            for line in file:
                dense = len(line.translate(None, _WORDS))
                heapq.heappush(held, (dense + (len(line) - dense) / _BYTES_A_TOKEN, line))
                size += len(line)
                total += 1
                while size > COUNTED_BYTES and len(held) > 1:
                    size -= len(heapq.heappop(held)[1])
    return [json.loads(line) for _, line in held], total


def _most_images(files: Sequence[Path]) -> int:
    most = 0
    for path in files:
        with path.open("rb") as file:
            most = max(most, *(len(json.loads(line)["images"]) for line in file))
    return most


def _tokenizer(context: Context) -> tuple[str, PreTrainedTokenizerBase]:
    model = context.job.default_model
    if not model or not model.name:
        raise _Uncounted("the job has no model")
    if model.url:
        raise _Uncounted("the job's model is on a server")
    try:
        tokens = context.tokenizers.of_model(model, "model", advice="")
    except PipelineError:
        raise _Uncounted("the model's tokenizer cannot be loaded") from None
    return public_name(model.name), tokens.tokenizer


def _of_chats(tokenizer: PreTrainedTokenizerBase, lines: list[Line]) -> Iterator[int]:
    """As `mlx_lm.tuner.datasets` does, which prefers a prompt and a completion to messages."""
    if "chat_template_type" in tokenizer.init_kwargs:
        raise _Uncounted("the model's chat template is part of mlx-lm")
    vocabulary = tokenizer.get_vocab()
    thinks = any(token in vocabulary for token in _THINKING_TOKENS)
    texts = []
    for line in lines:
        messages = line["messages"]
        if "prompt" in line and "completion" in line:
            asked = {"role": "user", "content": line["prompt"]}
            messages = [asked, {"role": "assistant", "content": line["completion"]}]
        texts.append(
            _rendered(tokenizer, messages, tools=line.get("tools"), enable_thinking=thinks)
        )
    return _lengths(tokenizer, texts, add_special_tokens=False)


def _of_pairs(tokenizer: PreTrainedTokenizerBase, lines: list[Line]) -> Iterator[int]:
    """As TRL's `DPOTrainer` does, for the prompt with each of its answers."""
    halves = [
        (line, line["prompt"] + line[key]) for line in lines for key in ("chosen", "rejected")
    ]
    if isinstance(lines[0]["prompt"], list):
        texts = [_rendered(tokenizer, each, tools=line.get("tools")) for line, each in halves]
        yield from _lengths(tokenizer, texts, add_special_tokens=False)
        return
    start = tokenizer.bos_token
    end = tokenizer.eos_token or ""
    texts = [text.removesuffix(end) + end for _, text in halves]
    for has_start in (False, True):
        alike = [text for text in texts if bool(start and text.startswith(start)) == has_start]
        yield from _lengths(tokenizer, alike, add_special_tokens=not has_start)


def _rendered(tokenizer: PreTrainedTokenizerBase, messages: list[Line], **options: Any) -> str:
    if not tokenizer.chat_template:
        raise _Uncounted("the model has no chat template of its own")
    messages = list(map(_without_images, messages))
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except Exception as error:  # a template may raise anything
        cause = str(error).strip().partition("\n")[0]
        raise _Uncounted(f"the model's chat template refuses a line ({cause})") from None


def _without_images(message: Line) -> Line:
    if not isinstance(message["content"], list):
        return message
    return message | {"content": [part for part in message["content"] if part["type"] != "image"]}


def _lengths(
    tokenizer: PreTrainedTokenizerBase, texts: list[str], add_special_tokens: bool
) -> Iterator[int]:
    """In batches, which use every core and little memory."""
    for start in range(0, len(texts), _BATCH):
        batch = texts[start : start + _BATCH]
        if not all(map(is_text, batch)):
            raise _Uncounted("a line holds half of a surrogate pair, which is not text")
        encoded = tokenizer(batch, add_special_tokens=add_special_tokens, verbose=False)
        yield from map(len, encoded["input_ids"])
