import functools
import inspect
import json
import shutil
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import transformer as tj
from transformer.profiling import _empty_disk_cache, on_compile

X = np.ones((4, 4), np.float32)
HOSTILE = "</style><img src=x onerror=a()>\"' \x1b[31m"


def this_line():
    return inspect.currentframe().f_back.f_lineno


def hints(function, *args):
    with tj.compile_report() as report:
        jax.jit(function).lower(*args)
    return [hint for row in report.functions for hint in row.hints]


def test_a_function_has_its_line_its_counts_and_its_size():
    inner = jax.jit(lambda x: jnp.sin(jnp.cos(x)))

    def outer(x):
        return inner(inner(x)) + x

    compiled = []
    with _empty_disk_cache(), tj.compile_report() as report, on_compile(lambda _, seconds: compiled.append(seconds)):
        for _ in range(2):
            jax.jit(functools.partial(outer))(X)
    (row,) = json.loads(json.dumps(report.to_json()))["functions"]
    assert (row["name"], row["file"], row["line"]) == ("outer", __file__, outer.__code__.co_firstlineno)
    assert (row["compiles"], row["cache_hits"], row["equations"], len(row["causes"])) == (2, 1, 5, 1)
    assert list(row["seconds"]) == ["trace", "lower", "compile"] and row["seconds"]["compile"] == sum(compiled)


def test_a_stage_inside_another_is_not_counted_twice():
    event = "/jax/core/compile/{}_duration".format
    with tj.compile_report() as report:
        jax.monitoring.record_event_time_span(event("backend_compile"), 0, 1, fun_name="jit(before)")
        jax.monitoring.record_event_time_span(event("jaxpr_trace"), 3, 4, fun_name="inner")
        jax.monitoring.record_event_time_span(event("backend_compile"), 4, 6, fun_name="jit(inner)")
        jax.monitoring.record_event_time_span(event("jaxpr_trace"), 2, 12, fun_name="outer")
    assert [(row.name, row.total_seconds) for row in report.functions] == [("outer", 7), ("inner", 3), ("before", 1)]


def test_operations_outside_jit_are_summed_by_line():
    x = jax.device_put(np.ones(37, np.float32))
    with tj.compile_report() as report:
        first, _ = this_line(), jnp.sinh(jnp.arctan(x))
        for length in range(31, 35):
            second, _ = this_line(), x[:length]
    rows = {row.line: row for row in report.functions}
    assert {line: row.operations for line, row in rows.items()} == {
        first: {"arctan": 1, "sinh": 1},
        second: {"dynamic_slice": 4},
    }
    assert "`slice_sizes` changed from (31,) to (32,)" in str(report) and rows[first].file == __file__


def test_a_compilation_inside_the_library_names_the_line_that_called_it():
    config = tj.Config(vocab_size=7, d_model=4, num_layers=1, num_heads=1)
    params = tj.init_params(jax.random.key(0), config)
    tj.forward(params, [[1]], config)
    with tj.compile_report() as report:
        line, _ = this_line(), tj.forward(params, [[1, 2]], config)
    assert {(span.caller_file, span.caller_line) for span in report.spans} == {(__file__, line)}


def test_the_report_survives_an_error_and_keeps_no_argument_alive():
    x = jax.device_put(X)
    reference = weakref.ref(x)
    with pytest.raises(ZeroDivisionError), tj.compile_report() as report:
        jax.jit(lambda x: x + 1)(x)
        del x
        assert reference() is None
        jax.jit(lambda: 1 / 0)()
    jax.jit(lambda x: x + 2)(X)
    assert report.compiles == 1 and len(report.functions) == 2


def test_large_captured_constants_are_named():
    table, small = np.ones((1024, 512), np.float32), np.ones((64, 64), np.float32)
    (hint,) = hints(lambda i: jnp.asarray(table)[i] + jnp.asarray(small)[i, 0], 0)
    assert "2.0 MiB" in hint and "`table`, float32[1024,512]" in hint
    inner = jax.jit(lambda x: x * table)
    assert "float32[1024,512]" in hints(lambda x: inner(x) + 1, 1.0)[0]
    assert hints(lambda table: table.sum() + small, table) == []


def test_an_unrolled_loop_is_found_and_other_repetition_is_not():
    def unrolled(w):
        x = w
        for _ in range(12):
            x = jnp.tanh(x @ w)
        return x.sum()

    def scanned(w):
        return jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), w, length=12)[0]

    def mapped(tree):
        for _ in range(1):
            tree = jax.tree.map(lambda x: jnp.tanh(x) * 2, tree)
        return tree

    for function in (unrolled, jax.grad(unrolled)):
        (hint,) = hints(function, X)
        assert f"test_report.py:{unrolled.__code__.co_firstlineno + 2} is unrolled about 12 times" in hint
    assert hints(scanned, X) == hints(mapped, [X] * 20) == []


def hostile_report():
    def function(x, mode):
        return x + 1

    function.__name__ = "<b>" + "long_name" * 12
    with tj.compile_report() as report:
        for mode in ("plain", HOSTILE):
            jax.jit(function, static_argnums=1)(X, mode)
    report.title = HOSTILE
    return report


def test_users_text_stays_text_and_no_file_is_replaced(tmp_path):
    report = hostile_report()
    report.save_html(path := tmp_path / "page.html")
    assert "<img" not in path.read_text() and "\x1b" not in path.read_text() + str(report)
    with pytest.raises(tj.UserError, match="already exists"):
        report.save_html(path)


@pytest.mark.browser
@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_fits_and_places_each_compilation(tmp_path, width):
    from playwright.sync_api import sync_playwright

    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on the PATH")
    report = hostile_report()
    report.save_html(tmp_path / "page.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width and len(requests) == 1
        track = page.locator(".lane:not(.axis) > div").bounding_box()
        bars = [bar.bounding_box() for bar in page.locator(".lane a:is(.compile, .hit)").all()]
        expected = [(span.start - report.start) / report.wall_seconds for span in report.functions[0].compilations]
        assert [(bar["x"] - track["x"]) / track["width"] for bar in bars] == pytest.approx(expected, abs=0.01)
        assert "static value mode" in page.locator("#details").inner_text()
