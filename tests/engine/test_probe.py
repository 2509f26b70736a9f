"""The check at load: what it must fail, what it must pass, and what the user is told."""

from dataclasses import replace

import mlx.core as mx
import pytest

from pipeline.engine.kv.checked import CheckedPages, tolerance
from tests.engine import test_pages

DTYPES = ["bfloat16", "float16", "float32"]
ONE_PERCENT = "merge", "sum / total", "1.01f * sum / total"


def checked_error(make, spec, **scene):
    made = []

    def watched(spec):
        made.append(CheckedPages(make(spec), spec))
        return made[0]

    test_pages.error(watched, spec, **scene)
    return made[0].error()


@pytest.mark.parametrize("name", test_pages.SPECS)
@pytest.mark.parametrize("make", [test_pages.plain, test_pages.with_kernels])
def test_sound_pages_are_well_within_the_tolerance(metal, make, name):
    spec = test_pages.SPECS[name]
    assert checked_error(make, spec, sinks=True) < tolerance(spec) / 2


def test_a_block_that_sees_the_whole_of_itself_is_checked_so():
    spec = test_pages.SMALL
    assert checked_error(test_pages.plain, spec, causal=False, sizes=(4, 16)) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_kernel_that_is_one_percent_off_is_beyond_the_tolerance(plant, dtype):
    plant(*ONE_PERCENT)
    spec = replace(test_pages.SMALL, dtype=getattr(mx, dtype))
    assert checked_error(test_pages.with_kernels, spec) > 1.3 * tolerance(spec)
