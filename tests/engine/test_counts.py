"""The counts of a Mac's work that `benchmarks.counts` reports."""

import pytest

from pipeline.engine.kv import recurrent
from tests.engine import counts, mac
from tests.engine.tiny import REAL_HEADS

# The benchmark counts every combination. Here each family has one precision.
SHAPES = list(zip(REAL_HEADS, (counts.PRECISIONS * 2)[::-1], strict=True))
each_shape = pytest.mark.parametrize(("family", "precision"), SHAPES)
each_family = pytest.mark.parametrize("family", REAL_HEADS)
each_precision = pytest.mark.parametrize("precision", counts.PRECISIONS)


@each_shape
def test_a_layer_takes_about_as_many_kernels_as_in_mlx_lm(family, precision):
    found = counts.kernels(family, precision)
    assert 15 < found["a_layer"] <= 1.15 * found["mlx_lm"]
    assert found["once"] <= found["mlx_lm_once"]


def test_without_our_kernels_it_takes_far_more(monkeypatch):
    monkeypatch.setenv("PIPELINE_METAL_KERNELS", "0")
    found = counts.kernels("llama", "bfloat16")
    assert found["a_layer"] > 2 * found["mlx_lm"]


@pytest.mark.parametrize(
    ("family", "precision", "kind"),
    [(*shape, kind) for n, kind in enumerate(counts.STEPS) for shape in SHAPES[n % 2 :: 2]],
)
def test_the_device_runs_dry_only_after_a_draft(family, precision, kind):
    plain, drafting = counts.waits_in(family, precision, kind)
    drafts = kind in ("forced text", "lookup", "draft model", "dflash")
    assert (plain or 0, drafting) == (0, 1 if drafts else None)
    assert plain is not None or drafts


def test_the_count_of_waits_sees_a_step_that_is_not_pipelined(monkeypatch):
    monkeypatch.setattr("pipeline.engine.devices.base.Device.is_async", False)
    assert counts.waits_in("llama", "bfloat16", "greedy") == [1, None]


@each_family
def test_prefill_at_a_context_of_32000_holds_under_256_mib(family):
    found = counts.temporaries(family, "bfloat16")
    del found["mlx_lm_512"]
    assert all(30 < peak < 256 for peak in found.values())


def test_a_peak_counts_what_is_alive_at_once():
    def work(x):
        return ((x + x) * (x - x)).reshape(-1).sum()

    assert mac.peak_bytes(work, mac.mx.zeros((10, 100))) == 3 * 4000


@each_family
def test_rows_that_share_a_prefix_read_little_more_than_each_page_once(family):
    found = counts.reads(family, "bfloat16")
    assert 1 < found["products"] <= 1.3 < found["kernel"]


@each_precision
def test_a_gemma_4_e2b_prompt_takes_no_more_products_than_in_mlx_lm(precision):
    found = counts.products("gemma4_text", precision)
    assert found == {"alone": [129, 276], "beside a decoding row": [129, 276], "mlx_lm": [129, 405]}


@each_precision
def test_a_steady_step_copies_no_recurrent_state(precision):
    assert counts.copies("qwen3_5", precision) == {"state_copies": 0, "mlx_lm": 0}


def test_the_count_of_copies_sees_one(monkeypatch):
    def copying(block, firsts):
        block.arrays = {key: array + 0 for key, array in block.arrays.items()}
        return block_group(block, firsts)

    block_group = recurrent._block_group
    monkeypatch.setattr(recurrent, "_block_group", copying)
    assert counts.copies("qwen3_5", "bfloat16")["state_copies"] == 3
