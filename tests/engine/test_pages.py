"""Every kind of pages against MLX's own attention, over seeded shapes and histories."""

import random
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from pipeline.engine import hardware
from pipeline.engine.devices.metal import kernels, products
from pipeline.engine.devices.metal.pages import InPlacePages, options_for
from pipeline.engine.kv import attention
from pipeline.engine.kv.buffer import Buffer, Encoded
from pipeline.engine.kv.page_plan import SHORT_FEED, PagePlan, Span
from pipeline.engine.kv.page_table import PAGE, PagePool, PageTable
from pipeline.engine.kv.pages import Pages
from pipeline.engine.model.specs import AttentionSpec, Quantization

SMALL = AttentionSpec(4, 2, 32, 32, mx.float32)
SPECS = {
    "llama": AttentionSpec(8, 2, 128, 128, mx.bfloat16),
    "gpt-oss window": AttentionSpec(8, 1, 64, 64, mx.float16, window=70),
    "gemma 4 global": AttentionSpec(8, 1, 512, 512, mx.float32),
    "awkward": AttentionSpec(6, 2, 72, 40, mx.float32, window=9),
    "one head": AttentionSpec(1, 1, 32, 32, mx.float32),
    "8 bits": replace(SMALL, quantization=Quantization(32, 8)),
    "3 bits": AttentionSpec(2, 1, 64, 128, mx.bfloat16, quantization=Quantization(64, 3)),
}

pytestmark = pytest.mark.usefixtures("gpu")


def error(
    make, spec, seed=0, causal=True, sinks=False, bias=0.0, sizes=(1, 1, 1, 2, 5, 40), prefix=0
):
    """The worst, over rows that fork from two nested prefixes and feed these many tokens."""
    rng, pool, pages = random.Random(seed), PagePool(spec.window), make(spec)
    mx.random.seed(seed)
    pool.resize(80)
    pages.resize(80)

    def draw(count, heads, size, shift=0.0):
        return (mx.random.normal((count, heads, size)) + shift).astype(spec.dtype)

    def grow(parent, count):
        """A row is its table, and its keys and values as they were stored."""
        table, keys, values = parent
        table = pool.fork(table, start := len(keys))
        pool.extend(table, start + count)
        new = (
            draw(count, spec.kv_heads, spec.key_size, bias),
            draw(count, spec.kv_heads, spec.value_size),
        )
        pages.write(PagePlan([Span(table, start, start + count)], None).places, *new)
        stored = [Encoded.of(x, spec.quantization).decode().astype(mx.float32) for x in new]
        return table, mx.concatenate([keys, stored[0]]), mx.concatenate([values, stored[1]])

    empty = [mx.zeros((0, spec.kv_heads, size)) for size in (spec.key_size, spec.value_size)]
    root = grow((PageTable([], [0]), *empty), prefix or rng.choice([PAGE, 5 * PAGE + 7]))
    branch = grow(root, rng.randrange(1, 30))
    rows = [(grow(rng.choice([root, branch]), n + rng.randrange(PAGE)), n) for n in sizes]
    rows.sort(key=lambda row: (row[1] > SHORT_FEED, row[0][0].pages))
    spans = [Span(table, len(keys) - n, len(keys)) for (table, keys, _), n in rows]
    queries = draw(sum(sizes), spec.query_heads, spec.key_size, bias)
    floors = (3 * mx.random.normal((spec.query_heads,))).astype(spec.dtype) if sinks else None
    scale = 2 * spec.key_size**-0.5
    got = pages.attend(PagePlan(spans, spec.window, causal), queries, scale, floors)

    expected, first = [], 0
    for (_, keys, values), n in rows:
        distance = mx.arange(len(keys) - n, len(keys))[:, None] - mx.arange(len(keys))
        mask = (distance >= 0) & (distance < (spec.window or 1 << 30)) if causal else None
        own = queries[first : (first := first + n)].astype(mx.float32)
        inputs = (x.swapaxes(0, 1)[None] for x in (own, keys, values))
        out = mx.fast.scaled_dot_product_attention(*inputs, scale=scale, mask=mask, sinks=floors)
        expected.append(out[0].swapaxes(0, 1))
    return np.abs(np.array(got.astype(mx.float32) - mx.concatenate(expected))).max()


def limit(spec):
    return 1e-4 if spec.dtype == mx.float32 else 0.06


def plain(spec):
    return Pages(spec, flash=False)


def with_kernels(spec):
    return InPlacePages(spec, flash=False)


def with_everything(spec):
    return InPlacePages(spec, flash=False, joins=True, multiplies=True, few_commits=True)


@pytest.fixture(params=["plain", "fused", "metal", "cpu"])
def make(request):
    if request.param == "metal":
        request.getfixturevalue("metal")
        return with_kernels
    if request.param == "cpu":
        request.getfixturevalue("cpu_kernels")
        return host_pages
    return lambda spec: Pages(spec, flash=request.param == "fused" and "flash" in options_for(spec))


def host_pages(spec):
    from pipeline.engine.devices.cpu.pages import HostPages

    if spec.quantization:
        pytest.skip("the CPU kernels leave quantized pages to MLX")
    pages = HostPages(spec, 80)
    pages.keys.view("u1")[:] = pages.values.view("u1")[:] = (
        255  # NaN: what was never written must never be read
    )
    return pages


@pytest.mark.parametrize("name", SPECS)
def test_attention_equals_mlxs(make, name):
    for seed in range(2):
        assert error(make, SPECS[name], seed, sinks=seed == 1) < limit(SPECS[name])


def test_many_rows_read_one_prefix(make):
    assert error(make, SMALL, seed=5, sizes=[1] * 33 + [3]) < limit(SMALL)


def test_a_block_sees_the_whole_of_itself(make):
    assert error(make, SMALL, causal=False, sizes=(4, 4, 16)) < limit(SMALL)


@pytest.mark.parametrize("kind", [plain, with_kernels])
def test_scores_in_the_thousands_keep_their_precision(metal, kind):
    """As Qwen2's are, from its large key and query biases. In bfloat16 they would be 8 apart."""
    assert error(kind, SPECS["llama"], bias=8.0) < 0.06


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (SMALL, {"sinks": True}),
        (SMALL, {"causal": False}),
        (SPECS["llama"], {"bias": 8.0}),
        (SPECS["3 bits"], {}),
        (replace(SPECS["awkward"], window=750), {}),
    ],
)
def test_a_widely_shared_prefix_is_multiplied_in_parts(metal, monkeypatch, spec, options):
    calls = counted(monkeypatch, products, "attend")
    monkeypatch.setattr(products, "_MOST_SCORES", 6 * 64 * spec.query_heads * PAGE)
    sizes = (1,) * 12 + (2, 3)
    assert error(with_everything, spec, sizes=sizes, prefix=790, **options) < limit(spec)
    ((queries, _, _, parts, _),) = calls
    assert len(queries) == 17 and len(parts) >= 2


def test_one_feed_that_is_wide_enough_keeps_its_last_page_for_the_kernel(metal):
    assert error(with_everything, SMALL, causal=False, sizes=(20,), prefix=600) < limit(SMALL)


@pytest.mark.parametrize("flash", [False, True])
@pytest.mark.parametrize("name", ["llama", "8 bits"])
def test_prompts_that_share_a_prefix_gather_it_once(monkeypatch, flash, name):
    spec = replace(SPECS[name], key_size=64, value_size=64)
    monkeypatch.setattr(attention, "_SCORE_BYTES", 1 << 20)
    gathers = counted(monkeypatch, Buffer, "gather")
    options = {"sinks": True, "sizes": (1, 40, 33, 50), "prefix": 2000}
    assert error(lambda spec: Pages(spec, flash, joins=True), spec, **options) < limit(spec)
    assert len(gathers) == 2


def test_a_long_prompt_is_split_by_heads_and_by_queries(monkeypatch):
    monkeypatch.setattr(attention, "_SCORE_BYTES", 20_000)
    monkeypatch.setattr("pipeline.engine.kv.pages._GATHER_BYTES", 1)
    for spec in SMALL, SPECS["awkward"]:
        assert error(plain, spec, sinks=True, sizes=(1, 100, 33)) < limit(spec)


def test_a_shared_page_is_read_once_for_many_rows():
    pool, prefix = PagePool(None), PageTable([], [0])
    pool.resize(20)
    pool.extend(prefix, 4 * PAGE)
    tables = [pool.fork(prefix, 4 * PAGE) for _ in range(16)]
    for table in tables:
        pool.extend(table, 4 * PAGE + 1)
    plan = PagePlan([Span(table, 4 * PAGE, 4 * PAGE + 1) for table in tables], None)
    tasks, _ = kernels._divide(plan.reads, 16, 16)
    assert (tasks[:, 1] - tasks[:, 0]).sum() == 4 + 16


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);  // "


@pytest.mark.skipif(hardware.on_metal(), reason="it is the shim that notices these")
@pytest.mark.parametrize(
    ("file", "right", "wrong", "symptom"),
    [
        ("attend", f"{BARRIER}these", "//", "order of the simdgroups"),
        ("attend", f"{BARRIER}every", "//", "order of the simdgroups"),
        ("attend", "q < count ? horizons[token] : 0", "horizons[token] * (q < count)", "bounds"),
        ("attend", "staged_keys[STAGE * KEY]", "staged_keys[STAGE * KEY - 1]", "bounds"),
        ("attend", "staged_keys[STAGE * KEY]", "staged_keys[9000]", "threadgroup memory"),
        ("attend", "score = simd_sum(score)", "if (lane) score = simd_sum(score)", "part ways"),
        ("attend", "int horizon[", "const device int* p = tasks; int horizon[", "not compile"),
        ("merge", "order[i]", "order[i - 1]", "bounds"),
        ("write", "index[source]", "index[source + 1]", "bounds"),
    ],
)
def test_the_shim_notices_a_planted_fault(plant, file, right, wrong, symptom):
    plant(file, right, wrong)
    with pytest.raises(RuntimeError, match=symptom):
        error(with_kernels, SMALL, sizes=(1, 3))


def test_a_window_frees_the_pages_behind_it_unless_a_snapshot_has_them():
    pool, table = PagePool(100), PageTable([], [0])
    pool.resize(7)
    for length in range(3000):
        pool.slide(table, length)
        pool.extend(table, length + 1)
        if length == 500:
            snapshot = pool.fork(table, length)
        assert table.bounds[0] <= max(length - 100, 0) and len(table.pages) <= 3
    assert not set(snapshot.pages) & set(table.pages)
    pool.release(snapshot.pages + table.pages)
    assert pool.free == 7
