"""Loads a model's weights, after saying how much memory they will take."""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.utils import load_adapters, load_model

from pipeline import hub
from pipeline.engine import device
from pipeline.engine.backends import cpu
from pipeline.engine.backends.cpu import blas
from pipeline.engine.model.network import Network
from pipeline.errors import JobError
from pipeline.records import Model


def identity(model: Model) -> tuple[Any, ...]:
    """Equal for models that can share one copy of the weights."""
    return model.name, model.revision, model.adapter_path, model.dtype


def open_lazily(model: Model, **options: Any) -> Any:
    """The mlx-lm model, none of whose weights has been read yet."""
    folder = hub.folder(model)
    try:
        module, _ = load_model(
            folder, lazy=True, trust_remote_code=model.trust_remote_code, **options
        )
        if model.adapter_path:
            load_adapters(module, model.adapter_path).eval()
    except (ValueError, KeyError, TypeError, OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:300]
        if "trust_remote_code" in cause:
            cause = "it runs code of its own. If you trust it, set model.trust_remote_code: true"
        raise JobError(f"The model {model.name} cannot be loaded: {cause}") from error
    if model.dtype:
        module.set_dtype(getattr(mx, model.dtype))
    return module


def _arrays(module: Any) -> list[mx.array]:
    return list(dict(tree_flatten(module.parameters())).values())


def stored_size(module: Any) -> int:
    return sum(array.nbytes for array in _arrays(module))


def size(module: Any, model: Model, room: int) -> int:
    """The bytes that `prepare` will leave the weights taking."""
    if _suits_kernels(module, room):
        from pipeline.engine.backends.cpu import layers

        return layers.size(module)
    widened = _widens(module, model, room)
    return stored_size(module) * (2 if widened else 1)


def prepare(module: Any, model: Model, room: int, kernels: bool = True) -> bool:
    """Read the weights in the fastest form that fits. True if that uses the CPU kernels."""
    if kernels := kernels and _suits_kernels(module, room):
        from pipeline.engine.backends.cpu import layers

        layers.install(module)
    elif _widens(module, model, room):
        module.set_dtype(mx.float32)
    for array in _arrays(module):
        mx.eval(array)
    mx.clear_cache()
    return kernels


def load(module: Any, model: Model, room: int) -> Network:
    kernels = prepare(module, model, room)
    try:
        with blas.one_thread(kernels):
            return Network(module, kernels)
    except (ValueError, RuntimeError) as error:
        raise JobError(f"The model {model.name} does not run: {error}") from error


def _suits_kernels(module: Any, room: int) -> bool:
    if not cpu.kernels_enabled():
        return False
    from pipeline.engine.backends.cpu import layers

    # Unpacking quantized weights makes them several times larger.
    return layers.size(module) <= max(0.8 * room, 2 * stored_size(module))


def _widens(module: Any, model: Model, room: int) -> bool:
    """Only float32 reaches the BLAS."""
    narrow = any(array.itemsize == 2 for array in _arrays(module))
    return device.on_cpu() and not model.dtype and narrow and 2 * stored_size(module) <= 0.8 * room
