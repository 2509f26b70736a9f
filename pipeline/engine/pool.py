"""The engine that a worker runs: a generator for each of a job's models, within one memory budget.

Models that fit together stay loaded. Otherwise one runs until it has no work left, and the next
takes its place.
"""

import gc
from collections import defaultdict
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from pipeline.engine import device
from pipeline.engine.assembly import Assembly, Loaded
from pipeline.engine.backends.base import Backend
from pipeline.engine.backends.choose import backend_for
from pipeline.engine.drafts.dflash import DFlashModel
from pipeline.engine.drafts.loading import open_draft
from pipeline.engine.generator import Generator
from pipeline.engine.model import weights
from pipeline.feedback.errors import JobError
from pipeline.feedback.notices import once_each
from pipeline.feedback.wording import size
from pipeline.records import Answer, Constraint, EngineSettings, Model, Request, Usage
from pipeline.records.engine import Setup
from pipeline.text.grammar import check_constraint, without_weights
from pipeline.text.tokenizer import tokenizer_of

_MOST_FOR_WEIGHTS = 0.7  # of the budget: the most that several models' weights may take
_LEAST_WORKING_BYTES = 64 << 20


class Pool:
    """Implements `records.Engine`, where its methods are described."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._usage = Usage(memory_budget_bytes=device.claim(settings.memory))
        self._notices: list[str] = []
        self._warn = once_each(self._notices.append, most=None)
        self.generators: dict[Model, Generator] = {}
        self._awaiting_load: dict[Model, list[list[Request]]] = defaultdict(list)
        self._setups: dict[Model, Setup] = {}
        self._current: Generator | None = None
        self._plan_memory()
        self._load(settings.models[0])
        for model, constraint in settings.constraints:
            self.check(model, constraint)

    def check(self, model: Model, constraint: Constraint) -> None:
        loaded = self.generators.get(model)
        grammars = loaded.grammars if loaded else without_weights(model, self._warn)
        check_constraint(grammars, constraint)

    def _plan_memory(self) -> None:
        """Decide who is loaded with whom, and refuse what cannot fit, before reading any weight."""
        settings, budget = self._settings, self._usage.memory_budget_bytes
        if settings.constraints:
            import xgrammar  # noqa: F401  (it brings torch, so it comes before memory is measured)
        for model in settings.models:
            tokenizer_of(model)
        modules = {weights.identity(m): (weights.open_lazily(m), m) for m in settings.models}
        self._free_bytes = budget - device.used()
        sizes = {
            key: self._new_backend().weight_bytes(x, model) for key, (x, model) in modules.items()
        }
        if settings.draft:
            first, draft = settings.models[0], open_draft(settings.draft, settings.models[0])
            sizes[weights.identity(first)] += self._new_backend().weight_bytes(
                draft, settings.draft
            )
        self._free_bytes = free_bytes = (
            budget - device.used()
        )  # again, now that the backends are imported
        largest = max(sizes, key=sizes.__getitem__)
        if sizes[largest] + _LEAST_WORKING_BYTES > free_bytes:
            needed = budget - free_bytes + sizes[largest] + _LEAST_WORKING_BYTES
            raise JobError(
                f"{modules[largest][1].name} needs at least {size(needed)} of memory, "
                f"and run.memory allows {size(budget)}. Raise run.memory, or use a "
                "smaller or quantized model."
            )
        self._sizes, self._all_fit = sizes, sum(sizes.values()) <= _MOST_FOR_WEIGHTS * free_bytes

    def _new_backend(self) -> Backend:
        return backend_for(self._free_bytes, self._warn, self._settings.gpu_fault)

    def _load(self, model: Model) -> None:
        """Load a model's weights, and build the generator of every model that shares them."""
        settings, key = self._settings, weights.identity(model)
        device.claim(self._usage.memory_budget_bytes)  # the steps may have lowered MLX's limit
        if not self._all_fit:
            device.unwire()
            self.generators.clear()
            self._current = None
            gc.collect()
            mx.clear_cache()
        before, loaded = device.used(), self._load_weights(weights.open_lazily(model), model)
        if model not in self._setups:  # the first time. On a CPU, compiled kernels take memory too
            self._free_bytes -= max(device.used() - before - self._sizes[key], 0)
        sharers = [m for m in dict.fromkeys(settings.models) if weights.identity(m) == key]
        if self._all_fit:
            free, shares = self._free_bytes - sum(self._sizes.values()), len(set(settings.models))
        else:
            free, shares = self._free_bytes - self._sizes[key], len(sharers)
        memory = max(free, _LEAST_WORKING_BYTES) // shares
        for sharer in sharers:
            draft = self._load_draft(loaded) if sharer == settings.models[0] else None
            network, backend = loaded
            parts = Assembly(
                sharer, network, backend, settings, memory, self._usage, self._warn, draft
            )
            self.generators[sharer] = generator = parts.generator()
            self._setups[sharer] = generator.setup(sharer.name)
            for requests in self._awaiting_load.pop(sharer, []):
                generator.submit(requests)
        device.begin_steps()

    def _load_weights(self, module: nn.Module, model: Model) -> Loaded:
        backend = self._new_backend()
        return Loaded(backend.load(module, model), backend)

    def _load_draft(self, target: Loaded) -> Loaded | DFlashModel | None:
        if not (draft := self._settings.draft):
            return None
        if isinstance(module := open_draft(draft, self._settings.models[0]), DFlashModel):
            target.backend.prepare(module, draft, target.network.dtype)
            return module
        return self._load_weights(module, draft)

    @property
    def usage(self) -> Usage:
        self._usage.peak_memory_bytes = device.peak()
        return self._usage

    @property
    def pending(self) -> int:
        parked = sum(len(batch) for batches in self._awaiting_load.values() for batch in batches)
        return parked + sum(generator.pending for generator in self.generators.values())

    def setups(self) -> list[Setup]:
        return list(self._setups.values())

    def submit(self, requests: list[Request]) -> None:
        by_model = defaultdict(list)
        for request in requests:
            by_model[request.model].append(request)
        for model, batch in by_model.items():
            if model in self.generators:
                self.generators[model].submit(batch)
            else:
                self._awaiting_load[model].append(batch)

    def withdraw(self, keys: list[str]) -> None:
        gone = set(keys)
        for batches in self._awaiting_load.values():
            batches[:] = [[r for r in batch if r.key not in gone] for batch in batches]
        for generator in self.generators.values():
            generator.withdraw(keys)

    def _next(self) -> Generator | None:
        """The generator to step. One that has a full batch goes first, the last in the job before
        the others. Otherwise the current one goes on, or else the first that has work."""
        busy = [g for m in self._settings.models if (g := self.generators.get(m)) and g.pending]
        if self._current not in busy:
            self._current = busy[0] if busy else None
        for generator in busy[::-1]:
            if generator.pending >= generator.scheduler.limits.batch_size:
                return generator
        return self._current

    def _model_to_load(self) -> Model | None:
        """An unloaded model whose turn has come."""
        waiting = [model for model, batches in self._awaiting_load.items() if any(batches)]
        return waiting[0] if waiting and (self._all_fit or not self._next()) else None

    def running(self) -> list[str]:
        # Admitting now makes the keys include those that the next step will start.
        generator = None if self._model_to_load() else self._next()
        return (
            [sequence.request.key for sequence in generator.scheduler.admit()] if generator else []
        )

    def step(self) -> list[Answer]:
        if model := self._model_to_load():
            self._load(model)
            return []
        if not (generator := self._next()):
            return []
        answers = generator.step()
        device.limit_freed_buffers(self._usage.memory_budget_bytes)
        return answers

    def unfinished(self) -> Iterator[Answer]:
        for generator in self.generators.values():
            yield from generator.unfinished()

    def notices(self) -> list[str]:
        notices, self._notices[:] = self._notices[:], []
        return notices
