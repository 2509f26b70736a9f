"""The engine that a worker runs: a step loop for each of a job's models, within one memory budget.

Models that fit together stay loaded. Otherwise one runs until it has no work left, and the next
takes its place. A model gets its vision tower only if it is shown an image.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator

import mlx.core as mx
import mlx.nn as nn

from pipeline.engine import hardware
from pipeline.engine.assembly import Assembly, Loaded, device_for
from pipeline.engine.devices.base import Device
from pipeline.engine.drafts.dflash import DFlashModel
from pipeline.engine.drafts.loading import open_draft
from pipeline.engine.model import weights
from pipeline.engine.step_loop import StepLoop
from pipeline.feedback.errors import JobError, once_each
from pipeline.feedback.wording import size
from pipeline.records import Answer, Constraint, EngineSettings, Model, Request, Usage
from pipeline.records.engine import Setup
from pipeline.records.messages import images_of
from pipeline.text.grammar import check_constraint, without_weights
from pipeline.text.tokenizer import tokenizer_of

_MOST_FOR_WEIGHTS = 0.7  # of the budget: the most that several models' weights may take
_LEAST_WORKING_BYTES = 64 << 20

_Assemble = Callable[[Model, int], StepLoop]  # over loaded weights, within so much memory


class Engine:
    """Implements `records.Engine`, where its methods are described."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._usage = Usage(memory_budget_bytes=hardware.claim_memory(settings.memory))
        self._notices: list[str] = []
        self._warn = once_each(self._notices.append, most=None)
        self.step_loops: dict[Model, StepLoop] = {}
        self._awaiting_load: dict[Model, list[list[Request]]] = defaultdict(list)
        self._setups: dict[Model, Setup] = {}
        self._current: StepLoop | None = None
        self._seeing = set(map(weights.identity, settings.seeing))
        self._unbatched: dict[weights.Identity, str] = {}  # why each runs a row at a time, or ""
        self._needs_tower = False  # a request has an image that nobody foresaw
        self._plan_memory()
        self._load(settings.models[0])
        for model, constraint in settings.constraints:
            self.check(model, constraint)

    def check(self, model: Model, constraint: Constraint) -> None:
        loaded = self.step_loops.get(model)
        grammars = loaded.grammars if loaded else without_weights(model, self._warn)
        check_constraint(grammars, constraint)

    def _plan_memory(self) -> None:
        """Decide who is loaded with whom, and refuse what cannot fit, before reading any weight."""
        settings = self._settings
        budget = self._usage.memory_budget_bytes
        if settings.constraints:
            import xgrammar  # noqa: F401  (it brings torch, so it comes before memory is measured)
        for model in settings.models:
            if tokenizer_of(model).sees and not weights.is_known(model):
                self._seeing.add(weights.identity(model))  # only mlx-vlm has its text model
        modules = {weights.identity(m): (self._open(m), m) for m in settings.models}
        self._free_bytes = budget - hardware.memory_used()
        sizes = {}
        for key, (module, model) in modules.items():
            sizes[key] = self._new_device().weight_bytes(module, model)
        if settings.draft:
            first = settings.models[0]
            draft = open_draft(settings.draft, settings.models[0])
            sizes[weights.identity(first)] += self._new_device().weight_bytes(draft, settings.draft)
        free_bytes = budget - hardware.memory_used()  # again, now that the devices are imported
        self._free_bytes = free_bytes
        largest = max(sizes, key=sizes.__getitem__)
        if sizes[largest] + _LEAST_WORKING_BYTES > free_bytes:
            needed = budget - free_bytes + sizes[largest] + _LEAST_WORKING_BYTES
            raise JobError(
                f"{modules[largest][1].name} needs at least {size(needed)} of memory, "
                f"and run.memory allows {size(budget)}. Raise run.memory, or use a "
                "smaller or quantized model."
            )
        self._sizes = sizes
        self._all_fit = sum(sizes.values()) <= _MOST_FOR_WEIGHTS * free_bytes
        # Now, since the check loads the weights by itself.
        self._unbatched = {key: self._why_unbatched(modules[key][1]) for key in self._seeing}

    def _open(self, model: Model) -> nn.Module:
        if weights.identity(model) not in self._seeing:
            return weights.open_lazily(model)
        try:
            tokenizer_of(model).images  # noqa: B018  (it says what is missing)
        except ValueError as error:
            raise JobError(f"{error}.") from None
        from pipeline.engine.vision.tower import open_whole

        return open_whole(model)

    def _why_unbatched(self, model: Model) -> str:
        from pipeline.engine.vision.check import why_unbatched

        cause = why_unbatched(model, self._new_device)
        if cause:
            self._warn(f"{model.name} runs through mlx-vlm, a row at a time: {cause}.")
        return cause

    def _new_device(self) -> Device:
        return device_for(self._free_bytes, self._warn, self._settings.gpu_fault)

    def _load(self, model: Model) -> None:
        """Load a model's weights, and build the step loop of every model that shares them."""
        settings = self._settings
        key = weights.identity(model)
        # The steps may have lowered MLX's limit.
        hardware.claim_memory(self._usage.memory_budget_bytes)
        if not self._all_fit:
            self._unload()
        before = hardware.memory_used()
        assemble = self._load_whole(model) if self._unbatched.get(key) else self._load_parts(model)
        if model not in self._setups:  # the first time. On a CPU, compiled kernels take memory too
            self._free_bytes -= max(hardware.memory_used() - before - self._sizes[key], 0)
        sharers = [m for m in dict.fromkeys(settings.models) if weights.identity(m) == key]
        if self._all_fit:
            free = self._free_bytes - sum(self._sizes.values())
            shares = len(set(settings.models))
        else:
            free = self._free_bytes - self._sizes[key]
            shares = len(sharers)
        memory = max(free, _LEAST_WORKING_BYTES) // shares
        for sharer in sharers:
            step_loop = assemble(sharer, memory)
            self.step_loops[sharer] = step_loop
            self._setups[sharer] = step_loop.setup(sharer.name)
            self._usage.width = max(self._usage.width, step_loop.width)
            for requests in self._awaiting_load.pop(sharer, []):
                step_loop.submit(requests)
        hardware.begin_steps()

    def _unload(self) -> None:
        hardware.unwire()
        self.step_loops.clear()
        self._current = None
        gc.collect()
        mx.clear_cache()

    def _load_parts(self, model: Model) -> _Assemble:
        settings = self._settings
        loaded = self._load_weights(weights.open_lazily(model), model)
        tower = None
        if weights.identity(model) in self._seeing:
            from pipeline.engine.vision.tower import load_tower

            tower = load_tower(model, *loaded)

        def assemble(sharer: Model, memory: int) -> StepLoop:
            drafts = sharer == settings.models[0] and settings.draft
            if drafts and tower:
                self._warn(f"The draft is off, since it cannot see what {model.name} is shown.")
            draft = self._load_draft(loaded) if drafts and not tower else None
            parts = Assembly(
                sharer, *loaded, settings, memory, self._usage, self._warn, draft, tower
            )
            return parts.step_loop()

        return assemble

    def _load_whole(self, model: Model) -> _Assemble:
        from pipeline.engine.vision.whole import RowAtATime, WholeModel

        whole = WholeModel(model, self._new_device())
        return lambda sharer, memory: RowAtATime(sharer, whole, memory, self._usage, self._warn)

    def _load_weights(self, module: nn.Module, model: Model) -> Loaded:
        device = self._new_device()
        return Loaded(device.load(module, model), device)

    def _load_draft(self, target: Loaded) -> Loaded | DFlashModel | None:
        draft = self._settings.draft
        if not draft:
            return None
        module = open_draft(draft, self._settings.models[0])
        if isinstance(module, DFlashModel):
            target.device.prepare(module, draft, target.network.dtype)
            return module
        return self._load_weights(module, draft)

    @property
    def usage(self) -> Usage:
        self._usage.peak_memory_bytes = hardware.peak_memory()
        return self._usage

    @property
    def pending(self) -> int:
        parked = sum(len(batch) for batches in self._awaiting_load.values() for batch in batches)
        return parked + sum(step_loop.pending for step_loop in self.step_loops.values())

    def setups(self) -> list[Setup]:
        return list(self._setups.values())

    def submit(self, requests: list[Request]) -> None:
        by_model = defaultdict(list)
        for request in requests:
            by_model[request.model].append(request)
        for model, batch in by_model.items():
            self._note_images(model, batch)
            if model in self.step_loops and not self._needs_tower:
                self.step_loops[model].submit(batch)
            else:
                self._awaiting_load[model].append(batch)

    def _note_images(self, model: Model, requests: list[Request]) -> None:
        """Rows may bring images in their own messages. Memory is then planned again."""
        key = weights.identity(model)
        is_blind = key not in self._seeing and tokenizer_of(model).sees
        if is_blind and any(images_of(request.messages) for request in requests):
            self._seeing.add(key)
            self._needs_tower = True

    def withdraw(self, keys: list[str]) -> None:
        gone = set(keys)
        for batches in self._awaiting_load.values():
            batches[:] = [[r for r in batch if r.key not in gone] for batch in batches]
        for step_loop in self.step_loops.values():
            step_loop.withdraw(keys)

    def _next(self) -> StepLoop | None:
        """The step loop to step. One that has a full batch goes first, the last in the job before
        the others. Otherwise the current one goes on, or else the first that has work."""
        loaded = filter(None, map(self.step_loops.get, self._settings.models))
        busy = [step_loop for step_loop in loaded if step_loop.pending]
        if self._current not in busy:
            self._current = busy[0] if busy else None
        for step_loop in busy[::-1]:
            if step_loop.pending >= step_loop.scheduler.limits.batch_size:
                return step_loop
        return self._current

    def _model_to_load(self) -> Model | None:
        """An unloaded model whose turn has come."""
        waiting = [model for model, batches in self._awaiting_load.items() if any(batches)]
        has_room = self._all_fit and not self._needs_tower
        if waiting and (has_room or not self._next()):
            return waiting[0]
        return None

    def running(self) -> list[str]:
        # Admitting now makes the keys include those that the next step will start.
        step_loop = None if self._model_to_load() else self._next()
        if not step_loop:
            return []
        return [sequence.request.key for sequence in step_loop.scheduler.admit()]

    def step(self) -> list[Answer]:
        model = self._model_to_load()
        if model:
            if self._needs_tower:
                self._unload()
                self._plan_memory()
                self._needs_tower = False
            self._load(model)
            return []
        step_loop = self._next()
        if not step_loop:
            return []
        answers = step_loop.step()
        hardware.limit_freed_buffers(self._usage.memory_budget_bytes)
        return answers

    def unfinished(self) -> Iterator[Answer]:
        for step_loop in self.step_loops.values():
            yield from step_loop.unfinished()

    def notices(self) -> list[str]:
        notices = self._notices.copy()
        self._notices.clear()  # in place, since `_warn` appends to this list
        return notices
