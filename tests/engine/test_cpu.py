"""The CPU's other kernels against the MLX operations that they replace, and whole models."""

import re
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import activations, gated_delta, gemma4_text, rope_utils

from pipeline.engine import hardware, tuning
from pipeline.engine.kv.page_plan import PagePlan, Span
from pipeline.engine.kv.page_table import PagePool, PageTable
from pipeline.engine.model.specs import AttentionSpec
from tests.engine import tiny
from tests.engine.oracle import ask, drain, hard_requests, start, text, texts
from tests.engine.test_engine import save_adapter

pytestmark = pytest.mark.usefixtures("cpu_kernels")

WITH_EXPERTS = {
    "llama": {},
    "qwen3_5": {"num_experts": 4},
    "gemma4_text": {"enable_moe_block": True, "top_k_experts": 2},
    "gpt_oss": {},
}


@pytest.fixture
def layers():
    from pipeline.engine.devices.cpu import layers

    return layers


@pytest.fixture
def functions():
    from pipeline.engine.devices.cpu import functions

    mx.random.seed(0)
    return functions


def close(ours, theirs):
    np.testing.assert_allclose(np.array(ours), np.array(theirs), rtol=2e-4, atol=2e-4, strict=True)


def test_activations(functions):
    gate, x = 30 * mx.random.normal((2, 5, 3, 1, 22))
    cases = [(stock, gate, x) for stock in (activations.swiglu, activations.swiglu_oai)]
    cases += [(activations.precise_swiglu, x, gate, x), (gemma4_text.logit_softcap, 30.0, x)]
    for stock, *given in [*cases, (gemma4_text.geglu, gate / 10, x)]:
        close(functions.STAND_INS[stock](*given), stock(*given))


def test_norms_and_rotations(layers):
    x, offsets = mx.random.normal((5, 3, 1, 102)), mx.array([0, 1, 7, 90, 300])
    norm = nn.RMSNorm(102)
    norm.weight = mx.random.normal((102,))
    close(layers.RMSNorm(norm)(x), norm(x))
    for rope in [
        nn.RoPE(102),
        nn.RoPE(8, scale=0.5),
        rope_utils.Llama3RoPE(102, scaling_config={"factor": 8}),
        rope_utils.YarnRoPE(64, scaling_factor=32),
        rope_utils.ProportionalRoPE(102, 24),
    ]:
        for heads, offset in (x, offsets), (x.swapaxes(1, 2), offsets), (x.swapaxes(1, 2), 11):
            close(layers.RoPE(rope)(heads, offset), rope(heads, offset=offset))


@pytest.mark.parametrize("bias", [False, True])
def test_a_short_convolution(layers, bias):
    stock, x = nn.Conv1d(37, 37, 4, groups=37, bias=bias), mx.random.normal((3, 9, 37))
    if bias:
        stock.bias = mx.random.normal((37,))
    close(layers.DepthwiseConv(stock)(x), stock(x))


@pytest.mark.parametrize("variant", [{}, {"allow_neg_eigval": True}, {"lower_bound": -2.0}])
def test_the_gated_delta_rule(functions, variant):
    q, k = mx.random.normal((2, 3, 5, 2, 24)) / 5
    given = q, k, mx.random.normal((3, 5, 4, 40)), *mx.random.normal((2, 3, 5, 4))
    given += (*mx.random.normal((2, 4)),)
    lengths = mx.array([[5], [2], [1]])
    for state, mask in (None, None), (mx.random.normal((3, 4, 40, 24)), mx.arange(5) < lengths):
        out, after = functions.gated_delta_update(*given, state, mask, **variant)
        expected, left = gated_delta.gated_delta_update(*given, state, mask, **variant)
        real = 1 if mask is None else mask[..., None, None]
        close(out * real, expected * real)
        close(after, left)


@pytest.mark.parametrize(("tokens", "length"), [(1, 1), (1, 150), (5, 16), (70, 99)])
def test_attention_over_arrays(functions, tokens, length):
    for heads, kv_heads, depth, width in (6, 2, 64, 64), (3, 3, 22, 40):
        queries = mx.random.normal((2, heads, tokens, depth))
        # Views into larger buffers, as slots are.
        keys, values = (
            mx.random.normal((3, kv_heads, 200, n))[1:, :, :length] for n in (depth, width)
        )
        distance = mx.arange(length - tokens, length)[:, None] - mx.arange(length)
        near = (distance >= 0) & (distance < mx.array([9, 40])[:, None, None, None])
        added = mx.where(
            near, mx.random.normal((2, heads, tokens, length)), mx.finfo(mx.float32).min
        )
        for mask, sinks in (
            (None, None),
            ("causal", None),
            (near, queries[0, :, 0, 0]),
            (added, None),
        ):
            options = {"scale": 0.3, "mask": mask, "sinks": sinks}
            expected = mx.fast.scaled_dot_product_attention(queries, keys, values, **options)
            close(functions.attention(queries, keys, values, **options), expected)


@pytest.mark.parametrize("window", [None, 70])
def test_attention_is_the_same_to_the_bit_however_pages_are_cut(window):
    from pipeline.engine.devices.cpu.pages import HostPages

    rng = np.random.default_rng(0)
    queries, keys, values = (rng.normal(size=(200, n, 64)).astype("f") for n in (6, 2, 2))

    def attended(ends):
        pool, pages = PagePool(window), HostPages(AttentionSpec(6, 2, 64, 64, mx.float16), 30)
        pool.resize(30)
        table, parts = PageTable([], [0]), []
        for begin, end in zip([0, *ends], ends, strict=False):
            pool.extend(table := pool.fork(table, begin), end)
            plan = PagePlan([Span(table, begin, end)], window)
            pages.write(plan.places, keys[begin:end], values[begin:end])
            parts.append(pages.attend(plan, queries[begin:end], 0.2, None))
        return np.concatenate(parts)

    for _ in range(5):
        cuts = sorted(rng.choice(range(1, 200), 9, replace=False).tolist())
        assert (attended([*cuts, 200]) == attended([200])).all()


def test_keys_past_half_precisions_range_stay_finite():
    from pipeline.engine.devices.cpu.pages import HostPages

    pages = HostPages(AttentionSpec(1, 1, 16, 16, mx.float16), 1)
    places = PagePlan([Span(PageTable([0], [0, 64]), 0, 1)], None).places
    pages.write(places, *np.array([1e6, -1e6], "f").repeat(16).reshape(2, 1, 1, 16))
    assert [x.decode().flatten().tolist() for x in pages.export(places)] == [
        [65504] * 16,
        [-65504] * 16,
    ]


def multiplies_integers(engine):
    (step_loop,) = engine.step_loops.values()
    return step_loop.device.kernel_names()[0] != "CPU products"


@pytest.mark.parametrize("family", [*WITH_EXPERTS, "phi", "with an adapter"])
def test_a_rounded_row_does_not_depend_on_its_batch(tiny_model, tmp_path, family):
    if family == "with an adapter":
        adapter = save_adapter(tmp_path, tiny_model("llama", "4bit"))
        model = tiny_model("llama", "4bit", adapter_path=adapter)
    else:
        model = tiny_model(family, "4bit", WITH_EXPERTS.get(family))
    requests = hard_requests(model)[:7]
    together = drain(start(model, attention="shared"), requests)
    alone = start(model, attention="shared", batch_size=1, prefill_step=256, speculate="off")
    assert multiplies_integers(alone)
    for request, answer in zip(requests[::-1], together[::-1], strict=True):
        assert drain(alone, [request])[0].logprobs == answer.logprobs


@pytest.mark.parametrize(("options", "layout"), [({}, "shared"), ({"kv_bits": 8}, "fused")])
def test_a_noisy_timing_chooses_fused_only_for_quantized_kv(
    tiny_model, monkeypatch, options, layout
):
    monkeypatch.setattr(tuning, "typical_seconds", lambda layout, *_: 1 + (layout.name == "shared"))
    model = tiny_model("llama", kv_group_size=32, **options)
    assert start(model, attention="auto").setups()[0]["layout"] == layout


def test_a_pool_that_shrinks_frees_its_memory_and_keeps_the_rest():
    from pipeline.engine.devices.cpu.pages import HostPages

    pages = HostPages(AttentionSpec(8, 8, 128, 128, mx.float32), 128)  # 64 MiB
    pages.keys[:] = pages.values[:] = 1
    before = hardware.memory_used()
    pages.resize(3)
    assert before - hardware.memory_used() > 56 << 20
    assert pages.keys[:3].all() and pages.values[:3].all()


@pytest.mark.parametrize("family", ["deepseek_v3", "mamba2", "glm4_moe"])
def test_a_model_with_products_of_its_own_is_not_rounded(tiny_model, family):
    assert not multiplies_integers(start(tiny_model(family, "4bit"), attention="shared"))


@pytest.mark.parametrize("family", [*WITH_EXPERTS, "deepseek_v3"])
def test_no_product_is_left_to_mlx(tiny_model, monkeypatch, family):
    from pipeline.engine.devices.cpu import arrays

    model = tiny_model(family, "4bit", WITH_EXPERTS.get(family))
    engine = start(model, attention="shared")
    monkeypatch.setattr(mx, "async_eval", lambda *_: None)  # it would hide what it computes
    with arrays.watching() as graph:
        texts(drain(engine, [ask(model, i, text(40, i), max_tokens=3) for i in range(2)]))
    left = re.findall(r'label ="(\w*(?:Matmul|MM|Convolution|Attention))', graph.getvalue())
    assert bool(left) == (family == "deepseek_v3")  # which does its own attention


@pytest.mark.parametrize("precision", ["bfloat16", "4bit"])
def test_float32_on_request_is_exact_and_doubles_the_kv(tiny_model, monkeypatch, precision):
    def run(model):
        engine = start(model, attention="shared")
        answers = drain(engine, hard_requests(model)[:5])
        return np.array(
            [answer.logprobs[0]["logprob"] for answer in answers]
        ), engine.usage.kv_bytes_per_token

    model = tiny_model("qwen3", precision)
    exact, wide = run(replace(model, dtype="float32"))
    rounded, narrow = run(model)
    assert 1e-5 < np.abs(rounded - exact).max() < (0.05 if precision == "4bit" else 0.005)
    assert narrow == wide // 2 == tiny.SIZES["num_hidden_layers"] * 2 * 32 * 2
    monkeypatch.setenv("PIPELINE_CPU_KERNELS", "0")
    np.testing.assert_allclose(exact, run(replace(model, dtype="float32"))[0], atol=2e-5)
