"""The backend of a Mac. PIPELINE_METAL_KERNELS=0 leaves it with MLX's own operations."""

import os
from functools import partial
from importlib.metadata import version

from pipeline.engine.backends.base import Backend
from pipeline.engine.backends.metal import kernels, trial
from pipeline.engine.backends.metal.pages import KERNELS
from pipeline.engine.kv.pages import LayerPages, Pages
from pipeline.engine.model.specs import AttentionSpec
from pipeline.engine.schedule.costs import TILE
from pipeline.feedback.notices import Tell, waiting
from pipeline.system.measurements import folder, measure_once, record

_FUSED_HEAD_SIZES = 64, 72, 80, 96, 128


class MetalBackend(Backend):
    tiled = True
    logit_rows = TILE

    def __init__(self, free_bytes: int, warn: Tell, gpu_fault: bool) -> None:
        """`gpu_fault` says that the last engine process died of a GPU fault."""
        super().__init__(free_bytes)
        self._warn, self._gpu_fault = warn, gpu_fault
        self._passed: dict[AttentionSpec, list[str]] = {}

    def kernel_names(self, layout: str = "shared") -> list[str]:
        used = [name for name in KERNELS if any(name in x for x in self._passed.values())]
        return [f"Metal {name}" for name in used if layout == "shared"]

    def has_flash_attention(self, spec: AttentionSpec) -> bool:
        return spec.key_size == spec.value_size in _FUSED_HEAD_SIZES

    def make_pages(self, spec: AttentionSpec, limit: int) -> LayerPages:
        if spec not in self._passed:
            self._passed[spec] = passed = []
            for name in KERNELS if os.environ.get("PIPELINE_METAL_KERNELS") != "0" else ():
                if not self._passes(name, spec):
                    break
                passed.append(name)
        kind = KERNELS[self._passed[spec][-1]] if self._passed[spec] else Pages
        return kind(spec, self.has_flash_attention(spec))

    def _passes(self, name: str, spec: AttentionSpec) -> bool:
        sources = [kernels.source(file) for file in ("attend", "element", "merge", "write")]
        subject = ["kernel", name, spec, version("mlx"), sources]
        passed = measure_once(subject, partial(self._try, name, spec)) == trial.PASSED
        if passed and self._gpu_fault:
            record(subject, self._told(name, "was in use when the GPU faulted"))
            return False
        return passed

    def _try(self, name: str, spec: AttentionSpec) -> str:
        waiting.warning("Trying the Metal %s kernel for this model. This happens once.", name)
        verdict = trial.verdict(name, spec)
        return verdict if verdict in (trial.PASSED, trial.SLOWER) else self._told(name, verdict)

    def _told(self, name: str, verdict: str) -> str:
        self._warn(
            f"The Metal {name} kernel {verdict}, so this and later runs go on without it. "
            f"To try it again, delete {folder()}."
        )
        return verdict
