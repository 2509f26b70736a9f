import math
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.sample_utils import make_repetition_penalty

from pipeline.engine.assembly import device_for
from pipeline.engine.decode import sampler
from pipeline.engine.decode.draws import Draws
from pipeline.records import Sampling
from tests.engine import mac


def rows(count, prompt=(), answer=(), **options):
    return [
        SimpleNamespace(
            sampling=Sampling(**options),
            request=SimpleNamespace(seed=seed),
            tokens=[*prompt, *answer],
            prompt_length=len(prompt),
            counts=Counter(answer),
        )
        for seed in range(count)
    ]


@pytest.fixture
def sample(either_path, gpu):
    return device_for(1 << 30, []).sample


def choose(sample, logits, batch, masks=None):
    draws = replace(Draws.of((row, []) for row in batch), masks=masks)
    return sample(mx.array(np.tile(logits, (len(batch), 1))), draws).tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"top_p": 0.6}, {"top_k": 3}, {"top_k": 1}, {"min_p": 0.3}, {"top_p": 0.9, "top_k": 6}],
)
def test_draws_follow_the_filtered_distribution(sample, options):
    logits = np.full(600, -30, np.float32)
    places = [5, 7, 255, 256, 300, 301, 512, 580, 598, 599]
    logits[places] = np.linspace(2, 0, 10)
    p = np.exp(logits[places] / 0.8)
    p /= p.sum()
    p *= (
        (p.cumsum() - p < options.get("top_p", 1))
        & (np.arange(10) < options.get("top_k", 10))
        & (p >= options.get("min_p", 0) * p[0])
    )
    expected = 4000 * p / p.sum()
    seen = Counter(choose(sample, logits, rows(4000, temperature=0.8, **options)))
    assert set(seen) == {place for place, count in zip(places, expected, strict=True) if count}
    assert (np.abs([seen[place] for place in places] - expected) <= 4 * expected**0.5).all()


def test_a_draw_depends_on_its_seed_and_position_alone(sample):
    logits = np.random.default_rng(0).normal(size=700).astype(np.float32)
    batch = rows(20, temperature=1, top_p=0.7) + rows(2) + rows(20, answer=[1], temperature=1)
    together = choose(sample, logits, batch)
    assert together == [choose(sample, logits, [row])[0] for row in batch]
    assert len(set(together)) > 30
    assert together[20] == logits.argmax()
    assert choose(sample, logits + np.float32(1e-5) * logits[::-1], batch) == together


@pytest.mark.parametrize("greedy", [0, 7])
@pytest.mark.parametrize("count", [5, 20, 64, 150])
@pytest.mark.parametrize("constrained", [False, True])
def test_padding_the_rows_changes_no_token_and_leaves_few_sizes(count, greedy, constrained):
    rng = np.random.default_rng(count)
    penalty = {"presence_penalty": 1} if constrained else {}
    batch = rows(greedy) + rows(count, answer=[5], temperature=1, top_p=0.9, **penalty)
    masks = rng.integers(-(2**31), 2**31, (len(batch), 32), np.int32) if constrained else None
    logits = rng.normal(size=1024).astype(np.float32)
    padded = partial(sampler.sample, row_multiple=32)
    assert choose(padded, logits, batch, masks) == choose(sampler.sample, logits, batch, masks)

    draws = replace(Draws.of((row, []) for row in batch), masks=masks)
    arrays = mac.lifetimes(lambda x: padded(x, draws), mx.zeros((len(batch), 1024)))
    large = {size // 4096 for *_, size in arrays if size > 16 * 4096 and size % 4096 == 0}
    assert all(rows % 8 == 0 for rows in large) and bool(large) == (count > 16)


def test_both_samplers_choose_the_same_tokens(cpu_kernels):
    rng = np.random.default_rng(1)
    logits = 3 * rng.normal(size=1000).astype(np.float32)
    batch = rows(100, [3, 4], [5, 5], temperature=1.3, top_p=0.5, top_k=40, presence_penalty=1)
    batch += rows(100, temperature=0.7, min_p=0.05) + rows(5)
    batch += rows(50, temperature=2, top_p=0.3) + rows(50, temperature=3, top_k=300)
    masks = rng.integers(-(2**31), 2**31, (len(batch), 32), np.int32)
    fast = device_for(1 << 30, []).sample
    chosen = choose(fast, logits, batch, masks)
    assert chosen == choose(sampler.sample, logits, batch, masks)
    assert all(masks[row, token // 32] >> token % 32 & 1 for row, token in enumerate(chosen))


@pytest.mark.parametrize(
    ("options", "winner"),
    [
        ({}, 0),
        ({"presence_penalty": 0.6}, 2),
        ({"presence_penalty": 0.4}, 0),
        ({"frequency_penalty": 0.15}, 1),
        ({"logit_bias": ((3, 4.0),)}, 3),
        ({"logit_bias": ((0, -0.1),), "frequency_penalty": 0.1}, 1),
    ],
)
def test_penalties_count_the_answer_and_not_the_prompt(sample, options, winner):
    logits = np.array([3.0, 2.8, 2.5, 0.0], np.float32)
    assert choose(sample, logits, rows(1, [2, 2], [0, 0, 0, 1], **options)) == [winner]


def test_repetition_penalty_is_mlx_lms(sample):
    rng = np.random.default_rng(2)
    for shift in (0, -9) * 10:
        logits, tokens = rng.normal(shift, size=30).astype(np.float32), rng.integers(30, size=40)
        expected = make_repetition_penalty(1.7)(mx.array(tokens), mx.array(logits)[None]).argmax()
        batch = rows(1, tokens[:30].tolist(), tokens[30:].tolist(), repetition_penalty=1.7)
        assert choose(sample, logits, batch) == [expected.item()]


def test_logprobs_list_the_token_then_the_likeliest():
    ids, values = sampler.logprobs(mx.log(mx.array([[1.0, 6, 3]])), mx.array([0]), 2)
    assert ids.tolist() == [[0, 1, 2]]
    assert np.exp(values[0]) == pytest.approx([0.1, 0.6, 0.3])


SIZE = 9000
SHAPES = {
    "flat": lambda noise: 0.3 * noise,
    "peaked": lambda noise: 4 * noise,
    "side by side": lambda noise: -np.log(np.arange(1, SIZE + 1)) + 0.1 * noise,
    "ties": lambda noise: np.round(2 * noise),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("top_k", "top_p"), [(20, 0.8), (256, 1), (257, 1), (0, 0.9), (0, 0.02), (1000, 0.5)]
)
def test_filters_keep_what_a_full_sort_would(sample, shape, top_k, top_p):
    logits = SHAPES[shape](np.random.default_rng(0).normal(size=SIZE)).astype(np.float32)
    p = np.exp(logits.astype(float))
    ranked = -np.sort(-p / p.sum())
    stays = (ranked.cumsum() - ranked < top_p) & (np.arange(SIZE) < (top_k or SIZE))
    kept = ranked[ranked >= ranked[stays].min()]
    drawn = p[choose(sample, logits, rows(300, temperature=1, top_k=top_k, top_p=top_p))] / p.sum()
    assert drawn.min() >= kept.min() * (1 - 1e-6)
    # Kolmogorov and Smirnov's test, on how likely each drawn token was.
    levels = np.unique(kept) * (1 - 1e-6)
    expected = np.array([kept[kept >= level].sum() for level in levels[:: -(-len(levels) // 200)]])
    seen = [(drawn >= level).mean() for level in levels[:: -(-len(levels) // 200)]]
    assert np.abs(seen - expected / kept.sum()).max() < 2 / 300**0.5


@pytest.mark.parametrize("options", [{"top_k": 20}, {"top_p": 0.9}, {"top_k": 5000}])
def test_the_graph_reads_no_value_and_sorts_no_vocabulary(options):
    draws = Draws.of((row, []) for row in rows(2, [1], [2], temperature=1, **options))

    def work(logits):
        return sampler.logprobs(logits, sampler.sample(logits, draws), 5)

    events = []
    mx.export_function(events.append, work, mx.zeros((2, 151_936)))  # raises if a value is read
    sorts = [e for e in events if "Sort" in e.get("name", "") or "Partition" in e.get("name", "")]
    assert max(event["inputs"][0][1][-1] for event in sorts) < 151_936 / 30


def test_queued_redraws_make_an_overrun_rarer_than_one_in_a_billion():
    for share in 0.99, 0.9, 0.5, 0.01, 1e-6:
        mean, rounds = -math.log(share), sampler._rounds(share)
        tail = sum(share * mean**n / math.factorial(n) for n in range(rounds, rounds + 60))
        assert 1e-12 < tail < 1.01e-9
    assert sampler._rounds(1) == 0
