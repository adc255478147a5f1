import numba
import numpy as np
import pytest

from ppo_lightning.learning.engines.fused.products import multiply_in_blocks


@numba.njit
def call_from_python(a, b, c):
    multiply_in_blocks(a, b, c)


@pytest.mark.parametrize("order", "CF")
def test_blocks_give_the_product_and_write_nothing_else(order):
    rng = np.random.default_rng(0)
    for rows, depth, columns in rng.integers([1, 0, 16], [14, 9, 70], (200, 3)):
        # Small whole numbers make the product exact in any order of summing.
        a = rng.integers(-9, 10, (rows, depth)).astype(np.float32, order=order)
        b = rng.integers(-9, 10, (depth, columns)).astype(np.float32)
        framed = np.full((rows + 8, columns), np.nan, np.float32)
        call_from_python(a, b, framed[4:-4])
        assert np.array_equal(framed[4:-4], a @ b)
        assert np.isnan(framed[:4]).all() and np.isnan(framed[-4:]).all()
