"""`mlx_lm.lora` for a CPU: its flags and its loss, with nothing computed that the loss masks."""

import pipeline.engine  # noqa: F401  (on Linux it gives MLX a fast BLAS, if it comes first)

# isort: split
from functools import partial

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx_lm import lora


def answer_loss(model: nn.Module, batch: mx.array, spans: mx.array) -> tuple[mx.array, mx.array]:
    """A span runs from the first token of a row's answer to the row's end."""
    starts, ends = np.array(spans).T
    batch = batch[:, : ends.max().item() + 1]
    targets = np.arange(1, batch.shape[1])
    trained = (starts[:, None] <= targets) & (targets <= ends[:, None])
    rows, positions = map(mx.array, trained.nonzero())
    hidden = model.model(batch[:, :-1])[rows, positions]
    logits = model.model.embed_tokens.as_linear(hidden)
    loss = nn.losses.cross_entropy(logits, batch[rows, positions + 1], reduction="mean")
    return loss, mx.array(len(rows))


if __name__ == "__main__":
    mx.disable_compile()  # the shapes depend on the values in `spans`
    lora.train = partial(lora.train, loss=answer_loss)
    lora.main()
