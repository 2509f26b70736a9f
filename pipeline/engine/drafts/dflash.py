"""A DFlash draft (arXiv 2602.06036): a few Qwen3 layers that propose a block in one pass.

Its context is a projection of the target's hidden states, one for each token. That KV lives in the
target's layout as extra layers, so it is shared, rewound and budgeted with the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import qwen3
from mlx_lm.models.cache import KVCache

from pipeline.engine.drafts.speculator import Proposal
from pipeline.engine.kv.layout import Feed, Layout
from pipeline.engine.model.hooks import Function, Hooks
from pipeline.engine.model.network import Network
from pipeline.engine.model.specs import MlxLmCache, spec_of
from pipeline.engine.schedule.sequence import Sequence

ARCHITECTURE = "DFlashDraftModel"


class _Options(TypedDict, total=False):
    target_layer_ids: list[int]
    mask_token_id: int


@dataclass
class DFlashArgs(qwen3.ModelArgs):
    block_size: int = 16
    num_target_layers: int = 0
    dflash_config: _Options = field(default_factory=_Options)


class DFlashModel(nn.Module):
    def __init__(self, args: DFlashArgs) -> None:
        super().__init__()
        self.args = args
        self.taps: tuple[int, ...] = tuple(args.dflash_config["target_layer_ids"])
        self.mask_token: int = args.dflash_config["mask_token_id"]
        self.fc = nn.Linear(len(self.taps) * args.hidden_size, args.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.layers = [qwen3.TransformerBlock(args) for _ in range(args.num_hidden_layers)]
        self.norm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)

    def remember(self, hidden: list[mx.array], caches: list[MlxLmCache]) -> None:
        """Add the target's hidden states to the context."""
        arrays: Any = hidden[0].__array_namespace__()  # the device's own, which need not be MLX
        context = self.hidden_norm(self.fc(arrays.concat(hidden, axis=-1)))
        for layer, cache in zip(self.layers, caches, strict=True):
            attention = layer.self_attn
            shape = (*context.shape[:2], attention.n_kv_heads, -1)
            keys = attention.k_norm(attention.k_proj(context).reshape(shape)).swapaxes(1, 2)
            values = attention.v_proj(context).reshape(shape).swapaxes(1, 2)
            cache.update_and_fetch(attention.rope(keys, offset=cache.offset), values)

    def __call__(self, x: mx.array, caches: list[MlxLmCache]) -> mx.array:
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, None, cache)
        return self.norm(x)


class DFlashNetwork:
    """A target whose every pass also extends its draft's context."""

    def __init__(
        self, target: Network, draft: DFlashModel, stand_ins: Mapping[Function, Function]
    ) -> None:
        self._target = target
        self.draft = draft
        self._hooks = Hooks(draft, stand_ins)
        parts = dict(target.model.named_modules())
        name = next(name for name in parts if name.endswith("embed_tokens"))
        self._embed = parts[name]
        # Gemma scales its embeddings outside the table.
        self._scale = getattr(parts[name.rpartition(".")[0]], "embed_scale", 1.0)
        heads = [m for name, m in parts.items() if name.endswith("lm_head")]
        self._head = heads[0] if heads else self._embed.as_linear
        own = [KVCache() for _ in draft.layers]
        draft.remember([self._embed(mx.array([[0]]))] * len(draft.taps), own)
        self.specs = target.specs + [spec_of(c, draft.args.num_attention_heads) for c in own]
        self._split = len(target.specs)

    def __call__(
        self, tokens: mx.array, caches: list[MlxLmCache], picks: list[int], narrows: bool = False
    ) -> mx.array | None:
        taps: dict[int, mx.array | None] = dict.fromkeys(self.draft.taps)
        logits = self._target(tokens, caches[: self._split], picks, narrows, taps)
        self.draft.remember([x for x in taps.values() if x is not None], caches[self._split :])
        return logits

    def block(
        self, tokens: mx.array, caches: list[MlxLmCache], picks: list[int], narrows: bool = False
    ) -> mx.array:
        """The draft's logits for a packed block."""
        with self._hooks.installed():
            out = self.draft(self._embed(tokens) * self._scale, caches[self._split :])
        return self._head(out[mx.array(picks, mx.int32)])[:, 0]


class DFlashProposer:
    def __init__(self, block_size: int, network: DFlashNetwork, layout: Layout) -> None:
        self._size = block_size - 1
        self._network = network
        self._layout = layout

    def propose(self, sequences: list[Sequence], fed: int, ending: bool) -> Proposal:
        ready = [
            s for s in sequences if self._layout.reserve(s.kv, s.computed, s.length + self._size)
        ]
        if not ready or not self._size:
            return Proposal([[] for _ in sequences])
        tokens = self.logits(ready).argmax(-1)
        mx.async_eval(tokens)
        return Proposal.on_device(sequences, ready, tokens)

    def logits(self, sequences: list[Sequence]) -> mx.array:
        masks = [self._network.draft.mask_token] * self._size
        feeds = [Feed(s.kv, s.computed, [s.tokens[-1], *masks], self._size) for s in sequences]
        logits = self._layout.forward(feeds, draft_forward=self._network.block)
        assert logits is not None
        return logits

    def forget(self, sequence: Sequence) -> None:
        """Its context goes with the sequence's KV."""
