"""Tells a draft's kind from its config, and refuses one that does not belong to the target."""

from dataclasses import replace
from functools import partial

import mlx.nn as nn
from mlx_lm.utils import load_config, load_model

from pipeline.engine.drafts import dflash
from pipeline.engine.model import weights
from pipeline.feedback.errors import JobError
from pipeline.records import Model
from pipeline.system import hub
from pipeline.text.tokenizer import tokenizer_of


def open_draft(draft: Model, target: Model) -> nn.Module:
    """The draft's module, none of whose weights has been read yet."""
    config = load_config(hub.folder(draft, weights=False))
    ours = tokenizer_of(target)
    names = config.get("architectures") or []
    if "dflash_config" not in config and dflash.ARCHITECTURE not in names:
        if tokenizer_of(draft).vocab != ours.vocab:
            raise JobError(f"The draft {draft.name} has another tokenizer than {target.name}.")
        return weights.open_lazily(draft)
    if names != [dflash.ARCHITECTURE]:
        raise JobError(f"The draft {draft.name} is a {names}; only {dflash.ARCHITECTURE} is read.")
    for theirs, key in [
        ("hidden_size", "hidden_size"),
        ("vocab_size", "vocab_size"),
        ("num_target_layers", "num_hidden_layers"),
    ]:
        if config.get(theirs) != ours.config.get(key):
            raise JobError(
                f"The draft {draft.name} is not for {target.name}: its {theirs} is "
                f"{config.get(theirs)}, and the model's is {ours.config.get(key)}."
            )
    classes = dflash.DFlashModel, dflash.DFlashArgs
    load = partial(load_model, get_model_classes=lambda config: classes)
    return weights.open_lazily(replace(draft, dtype=target.dtype), load)
