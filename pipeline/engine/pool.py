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
from pipeline.engine.drafts.dflash import DraftModel
from pipeline.engine.drafts.opening import open_draft
from pipeline.engine.generator import Generator
from pipeline.engine.model import weights
from pipeline.engine.text.grammar import check_constraint, without_weights
from pipeline.engine.text.prompts import tokenizer_of
from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import size
from pipeline.records import Answer, Constraint, EngineSettings, Model, Request, Usage
from pipeline.records.engine import Setup

_TOGETHER = 0.7  # of the budget: the most that several models' weights may take
_LEAST_WORKING_ROOM = 64 << 20


class Pool:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._usage = Usage(memory_budget_bytes=device.claim(settings.memory))
        self._notices: list[str] = []
        self.generators: dict[Model, Generator] = {}
        self._parked: dict[Model, list[list[Request]]] = defaultdict(list)  # for unloaded models
        self._setups: dict[Model, Setup] = {}
        self._current: Generator | None = None
        self._plan_memory()
        self._load(settings.models[0])
        for model, constraint in settings.constraints:
            self.check(model, constraint)

    def check(self, model: Model, constraint: Constraint) -> None:
        loaded = self.generators.get(model)
        grammars = loaded.grammars if loaded else without_weights(model, self._notices.append)
        check_constraint(grammars, constraint)

    def _plan_memory(self) -> None:
        """Decide who is loaded with whom, and refuse what cannot fit, before reading any weight."""
        settings, budget = self._settings, self._usage.memory_budget_bytes
        if settings.constraints:
            import xgrammar  # noqa: F401  (now, so that it counts as used)
        for model in settings.models:
            tokenizer_of(model)
        modules = {weights.identity(m): (weights.open_lazily(m), m) for m in settings.models}
        self._room = budget - device.used()
        sizes = {key: self._backend().weight_bytes(x, model) for key, (x, model) in modules.items()}
        if settings.draft:
            first, draft = settings.models[0], open_draft(settings.draft, settings.models[0])
            sizes[weights.identity(first)] += self._backend().weight_bytes(draft, settings.draft)
        self._room = room = budget - device.used()  # again, now that the backends are imported
        largest = max(sizes, key=sizes.__getitem__)
        if sizes[largest] + _LEAST_WORKING_ROOM > room:
            needed = budget - room + sizes[largest] + _LEAST_WORKING_ROOM
            raise JobError(
                f"{modules[largest][1].name} needs at least {size(needed)} of memory, "
                f"and run.memory allows {size(budget)}. Raise run.memory, or use a "
                "smaller or quantized model."
            )
        self._sizes, self._together = sizes, sum(sizes.values()) <= _TOGETHER * room

    def _backend(self) -> Backend:
        return backend_for(self._room, self._notices, self._settings.gpu_fault)

    def _load(self, model: Model) -> None:
        """Load a model's weights, and build the generator of every model that shares them."""
        settings, key = self._settings, weights.identity(model)
        if not self._together:
            self.generators.clear()
            self._current = None
            gc.collect()
            mx.clear_cache()
        before, loaded = device.used(), self._read(weights.open_lazily(model), model)
        # On a CPU, the compiled kernels take memory too.
        self._room -= max(device.used() - before - self._sizes[key], 0)
        sharers = [m for m in dict.fromkeys(settings.models) if weights.identity(m) == key]
        if self._together:
            free, shares = self._room - sum(self._sizes.values()), len(set(settings.models))
        else:
            free, shares = self._room - self._sizes[key], len(sharers)
        memory = max(free, _LEAST_WORKING_ROOM) // shares
        for sharer in sharers:
            draft = self._load_draft(loaded) if sharer == settings.models[0] else None
            parts = Assembly(sharer, *loaded, settings, memory, self._usage, self._notices, draft)
            self.generators[sharer] = generator = parts.generator()
            self._setups[sharer] = generator.setup(sharer.name)
            for requests in self._parked.pop(sharer, []):
                generator.submit(requests)
        mx.clear_cache()

    def _read(self, module: nn.Module, model: Model) -> Loaded:
        backend = self._backend()
        return Loaded(backend.load(module, model), backend)

    def _load_draft(self, target: Loaded) -> Loaded | DraftModel | None:
        if not (draft := self._settings.draft):
            return None
        if isinstance(module := open_draft(draft, self._settings.models[0]), DraftModel):
            target.backend.prepare(module, draft, target.network.dtype)
            return module
        return self._read(module, draft)

    @property
    def usage(self) -> Usage:
        self._usage.peak_memory_bytes = device.peak()
        return self._usage

    @property
    def pending(self) -> int:
        parked = sum(len(block) for blocks in self._parked.values() for block in blocks)
        return parked + sum(generator.pending for generator in self.generators.values())

    def setups(self) -> list[Setup]:
        return list(self._setups.values())

    def submit(self, requests: list[Request]) -> None:
        by_model = defaultdict(list)
        for request in requests:
            by_model[request.model].append(request)
        for model, block in by_model.items():
            if model in self.generators:
                self.generators[model].submit(block)
            else:
                self._parked[model].append(block)

    def cancel(self, keys: list[str]) -> None:
        gone = set(keys)
        for blocks in self._parked.values():
            blocks[:] = [[r for r in block if r.key not in gone] for block in blocks]
        for generator in self.generators.values():
            generator.cancel(keys)

    def _next(self) -> Generator | None:
        """The model to step: the latest step's once it has a full batch, or else the earliest's."""
        busy = [g for m in self._settings.models if (g := self.generators.get(m)) and g.pending]
        if self._current not in busy:
            self._current = busy[0] if busy else None
        for generator in busy[::-1]:
            if generator.pending >= generator.scheduler.limits.batch_size:
                return generator
        return self._current

    def _due(self) -> Model | None:
        """An unloaded model whose turn has come."""
        waiting = [model for model, blocks in self._parked.items() if any(blocks)]
        return waiting[0] if waiting and (self._together or not self._next()) else None

    def running(self) -> list[str]:
        generator = None if self._due() else self._next()
        return [row.request.key for row in generator.scheduler.admit()] if generator else []

    def step(self) -> list[Answer]:
        if model := self._due():
            self._load(model)
            return []
        generator = self._next()
        return generator.step() if generator else []

    def unfinished(self) -> Iterator[Answer]:
        for generator in self.generators.values():
            yield from generator.unfinished()

    def notices(self) -> list[str]:
        notices, self._notices[:] = self._notices[:], []
        return notices
