"""Small whole numbers make a product exact in any order of summing."""

from functools import partial

import numba
import numpy as np
import pytest

from ppo_lightning.fused.kernels import products


@numba.njit
def in_blocks(a, b, offsets, c):
    products.multiply_in_blocks(a, b, offsets, c)


@numba.njit
def added(a, b, c):
    products.add_product(a, b, c)


@numba.njit
def multiplied(a, b, offsets, c):
    products.multiply(a, b, offsets, c)


@numba.njit
def transposed(a, b, c, spare):
    products.multiply_transposed(a, b, c, spare)


@numba.njit
def transpose(source, target):
    products.transpose(source, target)


@pytest.fixture
def numbers():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.integers(-9, 10, shape).astype(np.float32)


def shapes(least, most):
    return np.random.default_rng(1).integers(least, most, (200, len(most)))


def assert_writes_only(expected, write):
    framed = np.full((len(expected) + 16, expected.shape[1]), np.nan, np.float32)
    write(framed[8:-8])
    assert np.array_equal(framed[8:-8], expected)
    assert np.isnan(framed[:8]).all() and np.isnan(framed[-8:]).all()


@pytest.mark.parametrize("order", "CF")
def test_blocks_give_the_product_with_or_without_offsets(numbers, order):
    for rows, depth, columns in shapes([1, 0, products.BLOCK_COLUMNS], [14, 9, 100]):
        a, b = np.asarray(numbers(rows, depth), order=order), numbers(depth, columns)
        offsets = numbers(rows)
        assert_writes_only(a @ b, partial(in_blocks, a, b, offsets[:0]))
        assert_writes_only(a @ b + offsets[:, None], partial(in_blocks, a, b, offsets))


def test_the_product_of_few_rows_with_many_columns(numbers):
    for rows, depth, columns in shapes([1, 1, 60], [4, 9, 200]):
        a, b, offsets = numbers(rows, depth), numbers(depth, columns), numbers(rows)
        assert_writes_only(a @ b + offsets[:, None], partial(multiplied, a, b, offsets))


def test_a_product_is_added_in_full_where_the_rows_of_its_target_overlap(numbers):
    rng = np.random.default_rng(2)
    for rows, depth, n_runs in shapes(1, [25, 9, 4]):
        a = products.ScatteredMatrix(
            numbers(90), rng.integers(50, size=rows), rng.permutation(40)[:depth]
        )
        b = numbers(depth, n_runs * products.RUN)
        columns = np.arange(n_runs * products.RUN)
        c = products.ScatteredMatrix(numbers(120), rng.integers(50, size=rows), columns)
        expected, left = c.numbers.copy(), a.numbers[np.add.outer(a.rows, a.columns)]
        np.add.at(expected, np.add.outer(c.rows, c.columns), left @ b)
        added(a, b, c)
        assert np.array_equal(c.numbers, expected)


def test_the_product_with_a_transpose(numbers):
    for rows, depth, columns in shapes(1, [40, 70, 40]):
        a, b = numbers(rows, depth), numbers(columns, depth)
        room = max(a.size, b.size) + rows * columns
        spare = np.full(room + 64, np.nan, np.float32)
        assert_writes_only(a @ b.T, partial(transposed, a, b, spare=spare[:room]))
        assert np.isnan(spare[room:]).all()


def test_transposing_gives_numpys_result(numbers):
    for shape in shapes(1, [30, 30]):
        source = numbers(*shape)
        assert_writes_only(source.T, partial(transpose, source))
