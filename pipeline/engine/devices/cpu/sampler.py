"""`decode/sampler.py`'s draw, row by row while the logits are in cache. Same tokens."""

import numpy as np

from pipeline.engine.decode.draws import BLOCK, SORTED_TOP_K, Draws
from pipeline.engine.devices.cpu.arrays import Array, host
from pipeline.engine.devices.cpu.jit import allocating, kernel, loose, routine
from pipeline.engine.devices.cpu.simd import (
    LANES,
    LOG2_E,
    exp2,
    lane_max,
    load,
    maximum,
    splat,
    store,
)
from pipeline.engine.devices.cpu.threads import claim, parallel, team

_EXCLUDED = np.float32(-np.inf)


def sample(logits: Array, draws: Draws) -> np.ndarray:
    """Overwrites the logits, if they are a NumPy array."""
    values = host(logits) if isinstance(logits, np.ndarray) else host(logits).copy()
    if draws.adjustments:
        positions, tokens, divisors, shifts = draws.adjustments
        old = values[positions, tokens]
        values[positions, tokens] = np.where(old < 0, old * divisors, old / divisors) + shifts
    chosen = np.empty(len(values), np.int32)
    masks = np.empty((0, 0), np.int32) if draws.masks is None else draws.masks
    options = draws.temperature, draws.top_p, draws.top_k, draws.min_p
    _sample(team(), values, masks, options, draws.keys, chosen)
    return chosen


@kernel
def _sample(
    team: np.ndarray, logits: np.ndarray, masks: np.ndarray, options: tuple[np.ndarray, ...],
    keys: np.ndarray, chosen: np.ndarray,
) -> None:  # fmt: skip
    parallel(team, _sample_rows, (team, logits, masks, options, keys, chosen))


@allocating
def _sample_rows(
    _: int, team: np.ndarray, logits: np.ndarray, masks: np.ndarray,
    options: tuple[np.ndarray, ...], keys: np.ndarray, chosen: np.ndarray,
) -> None:  # fmt: skip
    temperature, top_p, top_k, min_p = options
    while True:
        row = claim(team)
        if row >= len(logits):
            return
        values = _padded(logits[row])
        if len(masks):
            _mask(values, masks[row])
        top, chosen[row] = _argmax(values)
        if temperature[row] > 0:
            unit = splat(temperature[row] / LOG2_E)
            for at in range(0, len(values), LANES):
                store(values, at, exp2((load(values, at) - splat(top)) / unit))
            chosen[row] = _draw(values, top_p[row], top_k[row], min_p[row], keys[row])


@allocating
def _padded(values: np.ndarray) -> np.ndarray:
    if len(values) % BLOCK == 0:
        return values
    padded = np.empty(len(values) + -len(values) % BLOCK, np.float32)
    for i in range(len(values)):
        padded[i] = values[i]
    for i in range(len(values), len(padded)):
        padded[i] = _EXCLUDED
    return padded


@routine
def _mask(values: np.ndarray, words: np.ndarray) -> None:
    for index in range(len(words)):
        word = words[index]
        if word != -1:
            for bit in range(32):
                at = np.uint64(index * 32 + bit)
                values[at] = values[at] if word >> bit & 1 else _EXCLUDED


@routine
def _argmax(values: np.ndarray) -> tuple[np.float32, int]:
    top, best = _EXCLUDED, 0
    for start in range(0, len(values), BLOCK):
        highest = load(values, start)
        for at in range(start + LANES, start + BLOCK, LANES):
            highest = maximum(highest, load(values, at))
        if lane_max(highest) > top:
            top, best = lane_max(highest), start
    for at in range(best, best + BLOCK):
        if values[at] == top:
            return top, at
    return top, best


@loose
def _sums(weights: np.ndarray, floor: np.float32, sums: np.ndarray) -> tuple[float, int]:
    """Sum each block's weights above the floor. Returns their total, and how many they are."""
    total, count = 0.0, 0
    for block in range(len(sums)):
        mass, members = np.float32(0), np.float32(0)
        for i in range(BLOCK):
            weight = weights[np.uint64(block * BLOCK + i)]
            mass += weight if weight > floor else np.float32(0)
            members += np.float32(1) if weight > floor else np.float32(0)
        sums[block] = mass
        total, count = total + float(mass), count + int(members)
    return total, count


@allocating
def _draw(weights: np.ndarray, top_p: float, top_k: float, min_p: float, key: np.ndarray) -> int:
    sums = np.empty(len(weights) // BLOCK, np.float32)
    floor = np.float32(0)
    mass = _sums(weights, floor, sums)[0] * top_p
    if top_k <= SORTED_TOP_K:
        min_p = max(min_p, _cutoff(weights, int(top_k), mass if top_p < 1 else np.inf))
        top_p, top_k = 1.0, len(weights)
    if min_p > 0:
        floor = np.float32(min_p * (1 - 2**-23))
        _sums(weights, floor, sums)
    attempt = 0
    while True:
        start = _race(sums, np.float32(0), key, (attempt << 16) + BLOCK) * BLOCK
        token = start + _race(weights[start : start + BLOCK], floor, key, attempt << 16)
        floor, attempt = weights[token], attempt + 1
        if floor >= 1 or (top_p >= 1 and top_k >= len(weights)):
            return token
        likelier, count = _sums(weights, floor, sums)
        if count == 0 or (count < top_k and (likelier < mass or top_p >= 1)):
            return token


@allocating
def _cutoff(weights: np.ndarray, top_k: int, mass: float) -> float:
    """The least weight that stays, found among the `top_k` largest."""
    best = np.zeros(top_k, np.float32)
    for weight in weights:
        if weight > best[top_k - 1]:
            at = top_k - 1
            while at and best[at - 1] < weight:
                best[at] = best[at - 1]
                at -= 1
            best[at] = weight
    for weight in best:
        mass -= float(weight)
        if mass <= 0:
            break
    return weight


@routine
def _race(weights: np.ndarray, floor: np.float32, key: np.ndarray, first: int) -> int:
    best, winner = 0.0, 0
    for index in range(len(weights)):
        if weights[index] > floor:
            x = (first + index + np.int64(key[0])) & 0xFFFFFFFF
            x = (x ^ x >> 16) * 0x7FEB352D & 0xFFFFFFFF
            x = (x ^ x >> 15 ^ np.int64(key[1])) * 0x846CA68B & 0xFFFFFFFF
            x = (x ^ x >> 16) * 0x9E3779B1 & 0xFFFFFFFF
            uniform = (x + 0.5) * ((1 - 2**-23) / 2**32)
            # A clock is never below its uniform, so most need no logarithm.
            if weights[index] > best * uniform:
                score = weights[index] / -np.log1p(-uniform)
                if score > best:
                    best, winner = score, index
    return winner
