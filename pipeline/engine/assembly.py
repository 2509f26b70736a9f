"""Builds a model's generator: picks its layout, sizes its batches, and attaches its drafts."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import mlx.core as mx

from pipeline.engine import device, tuning
from pipeline.engine.backends.cpu import blas
from pipeline.engine.drafts import dflash
from pipeline.engine.drafts.governor import Governor
from pipeline.engine.drafts.jump import JumpForward
from pipeline.engine.drafts.model import ModelProposer
from pipeline.engine.drafts.ngram import NgramProposer
from pipeline.engine.drafts.speculator import LONGEST_DRAFT, Proposer, Speculator
from pipeline.engine.generator import Generator
from pipeline.engine.kv import choose, saved
from pipeline.engine.kv.layout import Layout
from pipeline.engine.model.network import Network
from pipeline.engine.remembered import remembered
from pipeline.engine.schedule.prefix_cache import PrefixCache
from pipeline.engine.schedule.scheduler import Limits, Scheduler
from pipeline.engine.text.prompts import Tokenizer, tokenizer_of
from pipeline.records import EngineSettings, Model, Usage

_SCRATCH = 0.3  # of a generator's memory: a third each for activations, attention and logits
_MOST_KEPT = 512  # conversations: each holds arrays in every layer, and Metal counts those


def _has_metal_kernel(cache: Any) -> bool:
    return cache.keys.shape[-1] == cache.values.shape[-1] in (64, 80, 96, 128)


@dataclass
class Assembly:
    model: Model
    network: Network
    settings: EngineSettings
    memory: int  # for KV and for the work of a step
    usage: Usage
    notices: list[str]
    draft: Any = None  # a Network, or a DFlash model

    def generator(self) -> Generator:
        settings, tokenizer = self.settings, tokenizer_of(self.model)
        scratch = min(int(self.memory * _SCRATCH), 3 << 30) // 3
        budget = self.memory - 3 * scratch
        draft_budget = budget // 4 if isinstance(self.draft, Network) else 0
        with blas.one_thread(self.network.cpu_kernels):
            build = self._choose(min(budget, 1 << 30))
        layout = build(self.network, self.model, budget - draft_budget)
        self._report_unquantized(layout)
        self.usage.kv_bytes_per_token = max(self.usage.kv_bytes_per_token, layout.token_bytes)
        curve = self._measured("decode", layout.name, lambda: tuning.decode_curve(layout))

        speculate = self._method(layout)
        network: Any = self.network
        if speculate == "dflash":
            network = dflash.DraftedNetwork(network, self.draft, network.cpu_kernels)
            layout = build(network, self.model, budget)
        disk = saved.SavedPrefixes(
            saved.identity(self.model, settings.draft if speculate == "dflash" else None),
            settings.prefix_folder,
            settings.prefix_folder_bytes,
            settings.prefix_files,
            self.notices,
        )
        positions = max(scratch // (16 * network.vocab_size), 1)  # a few float32 copies of each
        limits = self._limits(layout, tokenizer, curve, scratch, positions)
        prefixes = PrefixCache(layout, min(8 * limits.batch_size, _MOST_KEPT), disk)
        scheduler = Scheduler(layout, prefixes, limits)

        forced = settings.speculate != "auto"
        governor = Governor(dict(curve), forced, max(positions - limits.batch_size, LONGEST_DRAFT))
        proposer: Proposer | None = None
        if speculate == "dflash":
            size = min(settings.block_size or self.draft.args.block_size, LONGEST_DRAFT + 1)
            proposer = dflash.DFlashProposer(size, network, layout, scheduler)
        elif speculate == "model":
            proposer = self._model_proposer(draft_budget)
        elif speculate == "ngram":
            proposer = NgramProposer(governor, settings.block_size)
        jump = JumpForward(tokenizer) if speculate else None
        speculator = Speculator(scheduler, tokenizer.stop_tokens, governor, jump, proposer)
        return Generator(self.network, tokenizer, layout, scheduler, speculator, self.usage)

    def _measured(self, what: str, layout: str, measure: Any) -> Any:
        setup = [version("mlx"), str(mx.default_device()), self.network.cpu_kernels]
        room = self.memory.bit_length()  # a small budget cuts a measurement short
        return remembered([what, layout, saved.identity(self.model), setup, room], measure)

    def _choose(self, budget: int) -> choose.Builder:
        asked = self.settings.attention
        probed: dict[str, choose.Builder] = {}

        def race() -> str:
            probed.update(choose.working_layouts(self.network, self.model))
            return self._fastest(probed, budget)

        name = asked if asked != "auto" else self._measured("layout", "", race)
        if name in probed:
            build = probed[name]
        else:
            name, build = next(choose.working_layouts(self.network, self.model, name))
        if name == "single":
            self.notices.append(f"{self.model.name} cannot be batched, so it runs a row at a time.")
        elif asked not in ("auto", name):
            self.notices.append(
                f"attention: {asked} does not suit {self.model.name}; using {name}."
            )
        return build

    def _fastest(self, builders: dict[str, choose.Builder], budget: int) -> str:
        if len(builders) == 1:
            return next(iter(builders))
        for _ in range(1 if device.on_cpu() else 2):  # a GPU compiles its kernels in the first
            shared, fused = (
                tuning.typical_seconds(build(self.network, self.model, budget), 16) or 1e9
                for build in builders.values()
            )
        return "shared" if shared <= 1.05 * fused else "fused"  # `shared` also saves memory

    def _limits(
        self, layout: Layout, tokenizer: Tokenizer, curve: Any, scratch: int, positions: int
    ) -> Limits:
        batch = self.settings.batch_size or tuning.batch_size(curve)
        step = self.settings.prefill_step or self._measured(
            "prefill", layout.name, lambda: tuning.prefill_step(layout)
        )
        # A token's widest activations are a few times the MLP's width, itself a few times this.
        token_bytes = 4 * 32 * tokenizer.config.get("hidden_size", 4096)
        heads = tokenizer.config.get("num_attention_heads") or 32
        # A few copies of each score. `shared` makes them in float32, with tiles around them.
        score_bytes = 32 if layout.name == "shared" else 6 * self.network.dtype.size
        return Limits(
            batch_size=1 if layout.name == "single" else min(batch, positions),
            prefill_step=min(step, max(scratch // token_bytes, 16)),
            scores=1 << 60 if self._streams(layout) else scratch // (score_bytes * heads),
        )

    def _streams(self, layout: Layout) -> bool:
        """Whether attention runs without ever storing its scores."""
        if layout.name == "shared":
            return self.network.cpu_kernels and not self.model.kv_bits
        return (
            layout.packed
            and not device.on_cpu()
            and mx.metal.is_available()
            and all(_has_metal_kernel(cache) for cache in self.network.example)
        )

    def _method(self, layout: Layout) -> str | None:
        asked = self.settings.speculate
        if asked == "off":
            return None
        if not layout.rewinds:
            reason = "its cache cannot take tokens back"
        elif isinstance(self.draft, dflash.DraftModel):
            if layout.packed:
                return "dflash"
            reason = "DFlash needs a model that uses mlx-lm's attention helper"
        elif self.draft:
            return "model"
        else:  # drafts of unequal length would each need a padded pass
            return "ngram" if layout.packed or asked != "auto" else None
        self.notices.append(f"Speculation is off for {self.model.name}: {reason}.")
        return None

    def _model_proposer(self, budget: int) -> Proposer | None:
        model = self.settings.draft
        assert model
        with blas.one_thread(self.draft.cpu_kernels):
            _, build = next(choose.working_layouts(self.draft, model))
        if not (layout := build(self.draft, model, budget)).rewinds:
            self.notices.append(
                f"The draft {model.name} is off: its cache cannot take tokens back."
            )
            return None
        size = min((self.settings.block_size or 4) - 1, LONGEST_DRAFT)
        return ModelProposer(size, self.draft, layout, self.network.vocab_size)

    def _report_unquantized(self, layout: Layout) -> None:
        skipped = [
            str(index)
            for index, cache in enumerate(self.network.example)
            if layout.name == "single" or not choose.quantization(cache, self.model)
        ]
        if self.model.kv_bits and skipped:
            self.notices.append(
                f"kv_bits skips layers {', '.join(skipped)} of {self.model.name}. It applies to "
                "plain full attention whose head size is a multiple of kv_group_size."
            )
