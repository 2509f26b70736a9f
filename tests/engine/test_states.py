"""Recurrent state in blocks, under rows that join, rest, draft, fork and leave."""

import random
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest

from pipeline.engine.devices.base import Device
from pipeline.engine.kv import states
from pipeline.engine.kv.layout import Feed
from pipeline.engine.kv.shared import SharedLayout
from pipeline.engine.model.network import Network
from tests.engine import fake_model, tiny
from tests.engine.oracle import ask, drain, start, text

# So much state, in so many layers, that one layer's temporaries are little beside it.
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
WIDE |= {"num_hidden_layers": 40, "full_attention_interval": 40}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(states, "_BLOCK_ROWS", (4,))
    monkeypatch.setattr(states, "_PATIENCE", 2)


def shared(family, budget=1 << 30, **sizes):
    network = Network(tiny.randomize(tiny.build(family, **sizes)[0]).eval(), {})
    return network, SharedLayout(network, network.specs, budget, Device(0).make_pages, False)


@dataclass(eq=False)
class Row:
    kv: object
    tokens: list


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["qwen3_5", "mamba2", "lfm2"])
def test_no_history_of_the_batch_changes_a_rows_logits(small_blocks, gpu, family, seed):
    rng, (network, layout) = random.Random(seed), shared(family)
    rows, snapshots, seen = [], [], []
    for step in range(45):
        wanted = [3, 11, 6, 1, 9][step // 9]
        while len(rows) > wanted or (rows and rng.random() < 0.15):
            layout.close(rows.pop(rng.randrange(len(rows))).kv)
        if rows and rng.random() < 0.4:
            row = rng.choice(rows)
            snapshots.append(Row(layout.snapshot(row.kv, len(row.tokens)), row.tokens[:]))
        if len(snapshots) > 3:
            layout.drop(snapshots.pop(0).kv)
        while len(rows) < wanted:
            source = rng.choice([Row(None, []), *snapshots[-2:]])
            rows.append(Row(layout.open(source.kv, len(source.tokens), 99), source.tokens[:]))
        feeds, fed = [], [row for row in rows if rng.random() < 0.85] or rows
        for row in fed:
            length, draft = rng.choice([(1, 0)] * 8 + [(4, 0), (3, 2), (3, 2)])
            tokens, at = rng.choices(range(128), k=length), len(row.tokens)
            assert layout.reserve(row.kv, at, at + length, drafts=bool(draft))
            feeds.append(Feed(row.kv, at, tokens, 1, draft))
            seen.append([row.tokens + tokens])
            row.tokens += tokens[: length - rng.randint(0, draft)]
        for entry, logits in zip(seen[-len(fed) :], layout.forward(feeds), strict=True):
            entry.append(logits)
    longest = max(len(tokens) for tokens, _ in seen[::3])
    expected = network.model(mx.array([x + [0] * (longest - len(x)) for x, _ in seen[::3]]))
    for own, (tokens, logits) in zip(expected, seen[::3], strict=True):
        assert np.abs(np.array(own[len(tokens) - 1] - logits)).max() < 2e-3
    for row in rows:
        layout.close(row.kv)
    for snapshot in snapshots:
        layout.drop(snapshot.kv)
    assert layout._states.held_bytes(0) == 0


def test_only_a_row_that_joins_or_leaves_is_copied(tiny_model, monkeypatch):
    copied, write, copy = [], states._write, states._copy
    monkeypatch.setattr(states, "_write", lambda *seats: copied.append(1) or write(*seats))
    monkeypatch.setattr(states, "_copy", lambda seats: copied.append(len(seats)) or copy(seats))
    model, endless = tiny_model("lfm2"), ((127, -100),)
    engine = start(model, batch_size=64, prefill_step=512, speculate="off")
    copied.clear()
    lengths = random.Random(0).choices(range(10, 30), k=300)
    drain(
        engine,
        [
            ask(model, i, text(5, i), max_tokens=n, logit_bias=endless)
            for i, n in enumerate(lengths)
        ],
    )
    assert 300 <= sum(copied) <= 3.2 * 300  # beside prompts of its length, to its seat, and out


def test_a_step_holds_the_state_once():
    _, layout = shared("qwen3_5", **WIDE)
    kvs = [layout.open(None, 0, 9) for _ in range(8)]
    before = mx.get_active_memory()
    for step in range(3):
        mx.synchronize()
        mx.reset_peak_memory()
        mx.eval(layout.forward([Feed(kv, step, [1], 1) for kv in kvs]))
    state = 8 * layout.snapshot_bytes(0)
    assert state < mx.get_peak_memory() - before + state / 8 < 1.7 * state


def seated(layout, rows):
    kvs = [layout.open(None, 0, 9) for _ in range(rows)]
    mx.eval(layout.forward([Feed(kv, 0, [1], 1) for kv in kvs]))
    return kvs


def test_a_snapshot_of_a_seated_row_is_charged_at_once():
    size = shared("mamba2")[1].snapshot_bytes(0)
    _, layout = shared("mamba2", budget=17 * size)
    assert sum(bool(layout.snapshot(kv, 1)) for kv in seated(layout, 8) * 2) == 17 - 8


@pytest.mark.parametrize(("drafts", "rows"), [(1, 4), (3, 2), (9, 0)])
def test_each_pass_that_may_be_taken_back_is_charged_a_state(drafts, rows):
    size = shared("mamba2")[1].snapshot_bytes(0)
    _, layout = shared("mamba2", budget=17 * size)
    assert sum(layout.reserve(kv, 1, 2 + drafts, drafts) for kv in seated(layout, 8)) == rows


def test_a_resting_row_does_not_keep_an_outgrown_block_alive():
    def peak(resting):
        _, layout = shared("qwen3_5", **WIDE)
        kvs = seated(layout, 8)[resting:]
        feeds = [Feed(kv, 1, [1], 1) for kv in kvs]
        feeds += [Feed(layout.open(None, 0, 9), 0, [1], 1) for _ in range(2)]
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(layout.forward(feeds))
        return (mx.get_peak_memory() - before) / layout.snapshot_bytes(0)

    assert peak(resting=1) < peak(resting=0) + 4


def test_a_prompt_is_not_kept_waiting_by_rows_that_fill_their_tiles(tiny_model):
    model, endless = tiny_model(), {"max_tokens": 90, "logit_bias": ((127, -100),)}
    engine = fake_model.step_loop(model, batch=64, step=999, curve=fake_model.STEPPED)
    engine.layout.rests_freely = False
    engine.submit([ask(model, i, str(i), **endless) for i in range(32)])
    while engine.layout.passes[-1:] != [[1] * 32]:
        engine.step()
    engine.submit([ask(model, "new", "x", max_tokens=1)])
    assert [answer.key for _ in range(3) for answer in engine.step()] == ["new"]


def test_a_snapshot_with_much_state_must_spare_more_tokens(tiny_model):
    def computed(size):
        sizes = {"linear_key_head_dim": size, "linear_value_head_dim": size}
        model = tiny_model("qwen3_5", config=sizes | {"linear_num_value_heads": 8})
        engine = start(model)
        drain(engine, [ask(model, i, text(12) + str(i), max_tokens=1) for i in range(2)])
        return engine.usage.prompt - engine.usage.prompt_computed

    assert (computed(32), computed(256)) == (17, 0)
