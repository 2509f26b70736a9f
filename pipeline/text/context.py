"""How many tokens a model can hold, by its config."""

from collections.abc import Mapping

from pipeline.records.values import Value

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")
_UNSTATED = 1 << 30


def context_length(config: Mapping[str, Value]) -> int:
    """The length that it states, or a greater one that its scaling of RoPE allows.

    With `llama3` and `longrope`, the stated length is the scaled one already.
    """
    stated = next(filter(None, (_number(config, key) for key in _LENGTH_KEYS)), _UNSTATED)
    scaling = _rope_scaling(config)
    kind = str(scaling.get("type") or scaling.get("rope_type"))
    if kind.endswith("yarn"):
        trained = _number(scaling, "original_max_position_embeddings") or stated
    elif kind in ("linear", "dynamic") and "gemma3" not in str(config.get("model_type")):
        trained = stated  # Gemma 3 states the scaled length for this kind too
    else:
        return int(stated)
    return int(max(stated, trained * _number(scaling, "factor")))


def _rope_scaling(config: Mapping[str, Value]) -> Mapping[str, Value]:
    """transformers 5 has another name for it, and may give one for each kind of layer."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(scaling, dict):
        scaling = scaling.get("full_attention", scaling)
    return scaling if isinstance(scaling, dict) else {}


def _number(config: Mapping[str, Value], key: str) -> float:
    value = config.get(key)
    return value if isinstance(value, int | float) else 0
