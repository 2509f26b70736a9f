"""A DFlash draft (arXiv 2602.06036): a few Qwen3 layers that propose a block in one pass.

Its context is a projection of the target's hidden states, one for each token. That KV lives in the
target's layout as extra layers, so it is shared, rewound and budgeted with the rest.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import qwen3
from mlx_lm.models.cache import KVCache

from pipeline.engine.kv.layout import Feed, Layout
from pipeline.engine.model.network import Hooks, Network
from pipeline.engine.schedule.scheduler import Scheduler
from pipeline.engine.schedule.sequence import Generation

ARCHITECTURE = "DFlashDraftModel"


@dataclass
class DraftArgs(qwen3.ModelArgs):
    block_size: int = 16
    num_target_layers: int = 0
    dflash_config: Any = None


class DraftModel(nn.Module):
    def __init__(self, args: DraftArgs) -> None:
        super().__init__()
        self.args = args
        self.taps: tuple[int, ...] = tuple(args.dflash_config["target_layer_ids"])
        self.mask_token: int = args.dflash_config["mask_token_id"]
        self.fc = nn.Linear(len(self.taps) * args.hidden_size, args.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.layers = [qwen3.TransformerBlock(args) for _ in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)

    def remember(self, hidden: list[Any], caches: list[Any]) -> None:
        """Add the target's hidden states to the context."""
        join: Any = np.concatenate if isinstance(hidden[0], np.ndarray) else mx.concatenate
        context = self.hidden_norm(self.fc(join(hidden, axis=-1)))
        for layer, cache in zip(self.layers, caches, strict=True):
            attention = layer.self_attn
            shape = (*context.shape[:2], attention.n_kv_heads, -1)
            keys = attention.k_norm(attention.k_proj(context).reshape(shape)).swapaxes(1, 2)
            values = attention.v_proj(context).reshape(shape).swapaxes(1, 2)
            cache.update_and_fetch(attention.rope(keys, offset=cache.offset), values)

    def __call__(self, x: Any, caches: list[Any]) -> Any:
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, None, cache)
        return self.norm(x)


class DraftedNetwork:
    """A target whose every pass also extends its draft's context."""

    def __init__(self, target: Network, draft: DraftModel, cpu_kernels: bool) -> None:
        self._target, self.draft = target, draft
        self._hooks = Hooks(draft, cpu_kernels)
        self.cpu_kernels, self.vocab_size = target.cpu_kernels and cpu_kernels, target.vocab_size
        parts = dict(target.model.named_modules())
        self._embed = next(m for name, m in parts.items() if name.endswith("embed_tokens"))
        heads = [m for name, m in parts.items() if name.endswith("lm_head")]
        self._head = heads[0] if heads else self._embed.as_linear
        own = [KVCache() for _ in draft.layers]
        draft.remember([self._embed(mx.array([[0]]))] * len(draft.taps), own)
        self.example, self._split = target.example + own, len(target.example)

    def __call__(self, tokens: Any, caches: list[Any], picks: list[int]) -> Any:
        self._target.hidden = dict.fromkeys(self.draft.taps)
        logits = self._target(tokens, caches[: self._split], picks)
        hidden, self._target.hidden = self._target.hidden, {}
        self.draft.remember(list(hidden.values()), caches[self._split :])
        return logits

    def block(self, tokens: Any, caches: list[Any], picks: list[int]) -> Any:
        """The draft's logits for a packed block."""
        with self._hooks.installed():
            out = self.draft(self._embed(tokens), caches[self._split :])
        return self._head(out[picks if isinstance(out, np.ndarray) else mx.array(picks)])[:, 0]


class DFlashProposer:
    def __init__(
        self,
        block_size: int,
        network: DraftedNetwork,
        layout: Layout,
        scheduler: Scheduler,
    ) -> None:
        self._size = block_size - 1
        self._network, self._layout, self._scheduler = network, layout, scheduler

    def propose(self, rows: list[Generation], fed: int) -> list[list[int]]:
        ready = [
            row for row in rows if self._scheduler.make_room(row, len(row.tokens) + self._size)
        ]
        drafts = {}
        if ready and self._size:
            tokens = self.logits(ready).argmax(-1).reshape(len(ready), -1).tolist()
            drafts = dict(zip(ready, tokens, strict=True))
        return [drafts.get(row, []) for row in rows]

    def logits(self, rows: list[Generation]) -> Any:
        masks = [self._network.draft.mask_token] * self._size
        feeds = [Feed(row.sequence, [row.tokens[-1], *masks], self._size) for row in rows]
        logits = self._layout.forward(feeds, self._network.block, causal=False)
        for row in rows:
            row.sequence.length -= 1 + self._size
        return logits

    def forget(self, row: Generation) -> None:
        """Its context goes with the row's KV."""
