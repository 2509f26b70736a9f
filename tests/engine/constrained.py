"""Grammars over a tokenizer of bytes, and what their masks let a model write."""

import json
import random

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from pipeline.feedback.errors import once_each
from pipeline.records import Model
from pipeline.steps.constraints import of_schema
from pipeline.text.grammar import without_weights


def save_byte_model(folder):
    """Unlike the tiny models' tokenizer, this one can spell any text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    device = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    device.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    device.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=device, eos_token="<end>").save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    return Model(str(folder))


class Constrained:
    def __init__(self, model, schema):
        self.warnings = []
        self.shape = of_schema(json.dumps(schema))
        self._grammars = without_weights(model, once_each(self.warnings.append))
        self.pieces, (self.stop,), allowed, _ = self._grammars.vocabulary
        self._words = len(allowed)
        self.matcher()

    def matcher(self):
        return self._grammars.matcher(self.shape.constraint)

    def masks(self, matcher, draft=()):
        masks = np.zeros((1 + len(draft), self._words), np.int32)
        matcher.fill(masks, list(draft), None)
        return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little").astype(bool)

    def tokens(self, text):
        return [self.pieces.index(bytes([byte])) for byte in text.encode()]

    def admits(self, value):
        matcher = self.matcher()
        for token in self.tokens(json.dumps(value, ensure_ascii=False)):
            if not self.masks(matcher)[0, token]:
                return False
            assert matcher.accept(token)
        return bool(self.masks(matcher)[0, self.stop])

    def is_valid(self, text):
        try:
            self.shape.check(text)
        except ValueError:
            return False
        return True

    def sample(self, rng: random.Random, longest=80):
        """What a model might write that knows nothing but likes to finish, or None if it is cut."""
        matcher, text = self.matcher(), b""
        liked = {*self.tokens('"]},ab012'), self.stop}
        for _ in range(longest):
            allowed = np.flatnonzero(self.masks(matcher)[0]).tolist()
            assert allowed, text
            few = rng.random() < 0.8 and sorted(liked.intersection(allowed))
            if (token := rng.choice(few or allowed)) == self.stop:
                return text.decode(errors="replace")
            assert matcher.accept(token), text
            text += self.pieces[token]
        return None
