import math
from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from train.data.mixture import counts_before, even_parts, locate, shares_of

WEIGHTS = st.lists(st.just(0.0) | st.floats(1e-4, 1e3), min_size=1, max_size=9).filter(any)


@given(WEIGHTS, st.integers(0, 2**50))
def test_each_source_is_read_in_turn_and_stays_at_its_share(weights, first):
    shares, draws = shares_of(weights), np.arange(first, first + 60)
    sources, own_draws = locate(shares, draws)
    (counts,) = counts_before(shares, draws[:1]).tolist()
    exact = [Fraction(str(share)) for share in shares]
    bound = Fraction(math.ceil(math.log2(len(weights))), 2)
    for draw, source, own in zip(draws.tolist(), sources, own_draws, strict=True):
        assert sum(counts) == draw
        assert all(abs(n - draw * share / sum(exact)) <= bound for n, share in zip(counts, exact, strict=True))
        assert weights[source] > 0 and own == counts[source]
        counts[source] += 1


def test_any_ten_rows_hold_seven_and_three():
    assert shares_of([7, 3]) == shares_of([0.7, 0.3]) == shares_of([0.07, 0.03]) == (0.7, 0.3)
    sources, _ = locate((0.7, 0.3), 10**15 + np.arange(200))
    assert set(np.convolve(sources, np.ones(10, int), "valid")) == {3}


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(1, 300))
def test_a_limit_is_shared_evenly(sizes, total):
    expected = [1] * len(sizes)
    while sum(expected) < min(total, sum(sizes)):
        expected[min((n, i) for i, n in enumerate(expected) if n < sizes[i])[1]] += 1
    parts = even_parts(sizes, total)
    assert sorted(parts) == sorted(expected) and all(n <= size for n, size in zip(parts, sizes, strict=True))
