"""Turns requests into token ids, keeping chat-control tokens in users' text as plain text."""

import json
import re
import secrets
from collections.abc import Iterable
from functools import cache, cached_property

from mlx_lm.utils import load_config, load_tokenizer
from tokenizers import Tokenizer as Backend

from pipeline.engine.text.thinking import find_markers
from pipeline.feedback.errors import JobError
from pipeline.records import Message, Model, Request
from pipeline.system import hub
from pipeline.system.encoding import is_text

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
_LONGEST_TOKEN = 100  # characters; text longer than a context of these is refused untokenized


class Tokenizer:
    def __init__(self, model: Model) -> None:
        self.model = model
        folder = hub.folder(model, weights=False)
        options: dict[str, object] = {"trust_remote_code": model.trust_remote_code}
        if model.chat_template:
            options["chat_template"] = model.chat_template
        try:
            config = load_config(folder)
            self._wrapper = load_tokenizer(folder, options, config.get("eos_token_id"))
        except Exception as error:  # transformers raises many kinds
            cause = str(error).strip().partition("\n")[0]
            raise JobError(f"The tokenizer of {model.name} cannot be loaded: {cause}") from error
        self.hf = self._wrapper._tokenizer
        self.hf.model_max_length = 1 << 40  # or it prints a warning of its own
        self.vocab: dict[str, int] = self.hf.get_vocab()
        self.stop_tokens = frozenset(self._wrapper.eos_token_ids) | set(
            map(self._stop_token, model.eos_tokens)
        )
        self.config = config = {**config, **config.get("text_config", {})}
        self.context: int = next((config[k] for k in _CONTEXT_KEYS if config.get(k)), 1 << 30)
        self.raw = model.chat_template is False or not self._wrapper.has_chat_template
        template = "" if self.raw else str(self.hf.chat_template)
        self.markers = find_markers(self.vocab)
        self.mentions_thinking = self.markers.open in self.vocab or self.markers.open in template
        # Some models do not flag their turn markers as special, but their template spells them.
        controls = [
            token.content
            for token in self.hf.added_tokens_decoder.values()
            if token.special or (token.content.strip() and token.content in template)
            if token.content not in ("<think>", "</think>")
        ]
        pattern = "|".join(map(re.escape, sorted(controls, key=len, reverse=True)))
        self._controls = re.compile(f"({pattern or '(?!)'})")
        self._secret = secrets.token_hex(12)

    def _stop_token(self, token: str | int) -> int:
        if isinstance(token, int):
            return token
        if len(ids := self.encode(token)) != 1:
            raise JobError(
                f"model.eos_tokens: {token!r} is not one token of {self.model.name}. "
                "Use sampling.stop for longer text."
            )
        return ids[0]

    def encode(self, text: str) -> list[int]:
        return self.hf.encode(text, add_special_tokens=False)

    def decode(self, tokens: Iterable[int]) -> str:
        return self.hf.decode(list(tokens), clean_up_tokenization_spaces=False)

    def prompts(self, requests: list[Request], unfinished: bool = False) -> list[list[int] | str]:
        """Each request's tokens, or why it has none. `unfinished` leaves its last message open."""
        results: list[list[int] | str] = [""] * len(requests)
        texts = {}
        for index, request in enumerate(requests):
            try:
                text = self._render(request, unfinished or request.prefilled)
                if self._secret in text:
                    results[index] = self._encode_guarded(text)
                else:
                    texts[index] = text
            except ValueError as error:
                results[index] = str(error)
        if texts:
            encoded = self.hf(list(texts.values()), add_special_tokens=False)["input_ids"]
            for index, tokens in zip(texts, encoded, strict=True):
                results[index] = tokens
        return [self._checked(r) if isinstance(r, list) else r for r in results]

    def _checked(self, tokens: list[int]) -> list[int] | str:
        if self.raw and tokens[: len(self._opening)] != self._opening:
            tokens = self._opening + tokens  # a template adds its own
        if len(tokens) >= self.context:
            return f"the prompt has {len(tokens)} tokens; the model's context is {self.context}"
        return tokens or "the prompt is empty"

    @cached_property
    def _opening(self) -> list[int]:
        bos = self.hf.bos_token_id
        return [bos] if self.hf.encode("a")[:1] == [bos] else []

    def _render(self, request: Request, continued: bool) -> str:
        messages = [
            {
                name: self._guard(value, [s[1:] for s in request.trusted if s[0] == index])
                if name == "content"
                else self._guard(value)
                for name, value in message.items()
            }
            for index, message in enumerate(request.messages)
        ]
        if self.raw:
            text = "\n\n".join(str(message.get("content") or "") for message in messages)
        else:
            text = self._apply_template(messages, request, continued)
        if len(text) > self.context * _LONGEST_TOKEN:
            raise ValueError(
                f"the prompt has {len(text)} characters; "
                f"the model's context is {self.context} tokens"
            )
        if not is_text(text):
            raise ValueError("the prompt holds half of a surrogate pair, which is not text")
        return text

    def _apply_template(self, messages: list[Message], request: Request, continued: bool) -> str:
        options = json.loads(self.model.template_args)
        if request.thinking is not None:
            options["enable_thinking"] = request.thinking
        if request.tools:
            options["tools"] = self._guard(request.tools)
        options |= {"add_generation_prompt": not continued, "continue_final_message": continued}
        # mlx-lm's wrapper turns thinking on when it is unset. Here the template decides that.
        native = self._wrapper._chat_template and not self.model.chat_template
        renderer = self._wrapper if native else self.hf
        try:
            return renderer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            refusal = f"the model's chat template refused the messages: {error}"
            if any(message.get("role") == "system" for message in messages):
                try:
                    others = [message for message in messages if message.get("role") != "system"]
                    renderer.apply_chat_template(others, tokenize=False, **options)
                except Exception:
                    raise ValueError(refusal) from error
                refusal += (
                    ". It takes no system message: put that text at the start of the prompt, "
                    "or set model.chat_template"
                )
            raise ValueError(refusal) from error

    def _guard(self, value: object, trusted: Iterable[tuple[int, ...]] = ()) -> object:
        """Hide control tokens outside the trusted spans behind a mark that no row can guess."""

        def hide(found: re.Match[str]) -> str:
            if any(start <= found.start() and found.end() <= end for start, end in trusted):
                return found[0]
            return self._secret + found[0].encode().hex() + self._secret

        if isinstance(value, str):
            return self._controls.sub(hide, value)
        if isinstance(value, dict):
            return {self._guard(key): self._guard(item) for key, item in value.items()}
        return [self._guard(item) for item in value] if isinstance(value, list) else value

    def _encode_guarded(self, text: str) -> list[int]:
        tokens = []
        for piece in self._controls.split(text):
            if len(parts := piece.split(self._secret)) == 1:
                tokens += self.encode(piece)
                continue
            parts[1::2] = [bytes.fromhex(part).decode() for part in parts[1::2]]
            if self._textual:
                tokens += self._textual.encode("".join(parts), add_special_tokens=False).ids
            else:
                options = {"add_special_tokens": False, "split_special_tokens": True}
                tokens += self.hf.encode("".join(parts), **options)
        return tokens

    @cached_property
    def _textual(self) -> Backend | None:
        """The same tokenizer without its control tokens."""
        if not hasattr(self.hf, "backend_tokenizer"):
            return None
        backend = Backend.from_str(self.hf.backend_tokenizer.to_str())
        added = backend.get_added_tokens_decoder().values()
        backend.add_special_tokens(
            [t.content for t in added if self._controls.fullmatch(t.content)]
        )
        backend.encode_special_tokens = True
        return backend


@cache
def tokenizer_of(model: Model) -> Tokenizer:
    return Tokenizer(model)
