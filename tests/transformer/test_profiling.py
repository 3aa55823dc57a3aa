import jax
import numpy as np
import pytest

import transformer as tj

X = np.ones((4, 6), np.float32)


def test_benchmark_takes_static_and_keyword_arguments():
    seen = []

    def function(x, rows, config, *, scale, axis, function):
        seen.append((isinstance(scale, jax.core.Tracer), rows, config, axis, function))
        return (x.reshape(rows, -1) * scale).sum(axis)

    config = tj.Config(vocab_size=5)
    keywords = dict(scale=2.0, axis=1, function="name")
    tj.benchmark(function, X, 2, config, **keywords, static_argnames=("rows", "axis"), repeats=1)
    assert set(seen) == {(is_traced, 2, config, 1, "name") for is_traced in (True, False)}
    assert tj.benchmark(lambda x, rows: x.reshape(rows, -1), X, rows=3, static_argnums=1).peak_bytes >= 2 * X.nbytes


@pytest.mark.parametrize(
    ("argument", "options", "message"),
    [
        (X, {"static_argnames": "row"}, "Did you mean 'rows'"),
        (X, {"static_argnums": 2}, "static_argnums has 2"),
        ({"x": X, "name": "a"}, {}, "mixes arrays"),
    ],
)
def test_benchmark_refuses(argument, options, message):
    with pytest.raises(tj.UserError, match=message):
        tj.benchmark(lambda x, rows: x, argument, 2, **options)


def test_timings_read_by_themselves():
    text = repr(tj.Timings(0.0123, 0.0005, 1.5, 0.04, step=0.002, eager=0.01, peak_bytes=3 * 2**20))
    for part in ("12.3 ms", "500.0 µs", "1.50 s", "5.0x", "after 190 calls", "3.00 MiB"):
        assert part in text
    assert "never" in str(tj.Timings(1, 1, 1, 1, step=2, eager=1, peak_bytes=0))
