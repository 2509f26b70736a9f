"""A Mac's GPU. Wherever there are two ways to do a thing, a trial on that Mac chooses.

PIPELINE_METAL_KERNELS=0 leaves it with MLX's own operations.
"""

import os
from collections.abc import Mapping
from importlib.metadata import version

from pipeline.engine.devices.base import Device
from pipeline.engine.devices.metal import delta, kernels, trial
from pipeline.engine.devices.metal.pages import FUSED_UNASKED, options_for, pages_with
from pipeline.engine.kv.pages import LayerPages
from pipeline.engine.model.hooks import Function
from pipeline.engine.model.specs import AttentionSpec
from pipeline.engine.schedule.costs import TILE
from pipeline.feedback.errors import Tell, waiting
from pipeline.system.measurements import folder, measure_once


class MetalDevice(Device):
    tiled = True
    logit_rows = TILE

    def __init__(self, free_bytes: int, warn: Tell, gpu_fault: bool) -> None:
        """`gpu_fault` says that earlier engines of this run may have died of our kernels."""
        super().__init__(free_bytes)
        self._warn = warn
        self._allows_kernels = not gpu_fault and os.environ.get("PIPELINE_METAL_KERNELS") != "0"
        self._passed: dict[trial.Spec, list[str]] = {}
        self._has_announced = False

    def kernel_names(self, layout: str = "shared") -> list[str]:
        used = dict.fromkeys(name for names in self._passed.values() for name in names)
        return [f"Metal {name}" for name in used if layout == "shared" or name == delta.OPTION]

    def stand_ins(self) -> Mapping[Function, Function]:
        return {delta.stock: delta.stand_in(lambda spec: bool(self._options(spec)))}

    def has_flash_attention(self, spec: AttentionSpec) -> bool:
        return spec.key_size == spec.value_size in FUSED_UNASKED

    def make_pages(self, spec: AttentionSpec, limit: int) -> LayerPages:
        return pages_with(self._options(spec), spec)

    def _options(self, spec: trial.Spec) -> list[str]:
        """Those that pass for a layer, each tried beside the ones that have passed before it."""
        if spec not in self._passed:
            self._passed[spec] = passed = list[str]()
            options = options_for(spec) if isinstance(spec, AttentionSpec) else {delta.OPTION: None}
            for option, needed in options.items():
                is_allowed = self._allows_kernels or option != "attention"
                if is_allowed and needed in (None, *passed) and self._passes(option, spec, passed):
                    passed.append(option)
        return self._passed[spec]

    def _passes(self, option: str, spec: trial.Spec, others: list[str]) -> bool:
        sources = [kernels.source(file) for file in ("attend", "element", "merge", "write")]
        subject = ["trial", option, spec, others, version("mlx"), version("mlx-lm"), sources]
        try:
            return measure_once(subject, lambda: self._try(option, spec, others)) == trial.PASSED
        except trial.Undecided as outcome:  # and so nothing is remembered
            self._warn(
                f"The trial of Metal {option} {outcome}. This run goes on without it, "
                "and the next tries again."
            )
            return False

    def _try(self, option: str, spec: trial.Spec, others: list[str]) -> str:
        if not self._has_announced:
            waiting.warning("Finding this model's fastest kernels on this Mac. This happens once.")
            self._has_announced = True
        verdict = trial.verdict(option, spec, others)
        if verdict not in (trial.PASSED, trial.SLOWER):
            self._warn(
                f"Metal {option} {verdict}, so this and later runs go on without it. "
                f"To try it again, delete {folder()}."
            )
        return verdict
