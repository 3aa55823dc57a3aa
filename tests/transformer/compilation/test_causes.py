"""A planted case of each cause. These also fail when a release of JAX moves what `jax_state.py` reads."""

import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import transformer as tj

X = np.ones(8, np.float32)


@dataclasses.dataclass(frozen=True)
class Settings:
    name: str = "a"
    depth: int = 1


class Opaque:
    pass


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    w: jax.Array
    mode: str = dataclasses.field(metadata={"static": True})


def on(spec):
    return jax.device_put(X, NamedSharding(Mesh(jax.devices()[:2], "data"), spec))


def at(device):
    return jax.device_put(X, jax.devices()[device])


def new_step():
    @functools.partial(jax.jit, static_argnames="config")
    def step(batch, config=None):
        return sum(jax.tree.leaves(batch))

    return step


def causes(report):
    assert not [hint for row in report.functions for hint in row.hints if "could not be read" in hint]
    return [cause for row in report.functions for cause in row.causes]


CASES = {
    "shape": (
        lambda: [({"x": X},), ({"x": X[:5]},)],
        "shape of `batch['x']` changed from float32[8] to float32[5]. Pad",
    ),
    "dtype": (lambda: [(X,), (X.astype(np.int32),)], "dtype of `batch` changed from float32[8] to int32[8]. Cast"),
    "weak": (lambda: [(1.0,), (np.float32(1),)], "weak type of `batch` changed from weak float32[] to float32[]."),
    "static": (lambda: [(X, 1), (X, 2)], "static value `config` changed from 1 to 2."),
    "field": (lambda: [(X, Settings()), (X, Settings(depth=3))], "static value `config.depth` changed from 1 to 3."),
    "object": (lambda: [(X, Opaque()), (X, Opaque())], "`config`, <Opaque object>, was made anew"),
    "node": (lambda: [(State(X, "train"),), (State(X, "eval"),)], "`batch.mode` changed from 'train' to 'eval'."),
    "keys": (lambda: [({"x": X},), ({"x": X, "y": X},)], "keys ['x'] to a dict with keys ['x', 'y']. Pass the same"),
    "none": (lambda: [([X, None],), ([X, X],)], "structure of `batch[1]` changed from None to float32[8]."),
    "list": (lambda: [([X],), ((X,),)], "structure of `batch` changed from a list of 1 to a tuple of 1."),
    "committed": (lambda: [(X,), (at(0),)], "sharding of `batch` changed from uncommitted to committed to cpu:0."),
    "device": (
        lambda: [(at(0),), (at(1),)],
        "sharding of `batch` changed from committed to cpu:0 to committed to cpu:1",
    ),
    "spec": (lambda: [(on(P()),), (on(P("data")),)], f"sharding of `batch` changed from {P()} on the mesh"),
    "mesh": (lambda: [(X,), (on(P("data")),)], f"from uncommitted to {P('data')} on the mesh {{'data': 2}}"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_report_and_the_guard_name_the_same_cause(case):
    make, expected = CASES[case]
    first, second = make()
    step, guarded = new_step(), new_step()
    with tj.compile_report() as report:
        step(*first), step(*first), step(*second), step(*second)
    (cause,) = causes(report)
    assert expected in cause and cause.count(" changed ") <= 1
    guarded(*first)
    with pytest.raises(tj.RecompileError) as caught, tj.no_recompile():
        guarded(*first)
        guarded(*second)
    assert str(caught.value).startswith("step at ") and str(caught.value).endswith(cause)


def test_a_function_made_anew():
    with tj.compile_report() as report:
        for _ in range(3):
            jax.jit(lambda x: x + 1)(X)
    assert ["made anew" in cause and "outside the loop" in cause for cause in causes(report)] == [True, True]
    with pytest.raises(tj.RecompileError, match="made anew"), tj.no_recompile():
        new_step()(X)


def test_keywords_settings_and_transformations():
    def total(x):
        return jnp.sin(x).sum()

    jitted = jax.jit(total)
    with tj.compile_report() as report:
        jitted(X)
        jitted(x=X)
        with jax.default_matmul_precision("highest"):
            jitted(X)
        jax.jit(jax.grad(total))(X)
    keyword, setting, gradient = causes(report)
    assert "passed by keyword changed from nothing to x" in keyword
    assert "`jax_default_matmul_precision` changed from None to highest" in setting
    assert "another form" in gradient and "made anew" not in gradient


def test_programs_that_are_lowered_first_and_compiled_later():
    step = new_step()
    with tj.compile_report() as report:
        for lowered in [step.lower(X, 1), step.lower(X, 2)]:
            lowered.compile()
    assert [cause.partition(". ")[0] for cause in causes(report)] == ["The static value `config` changed from 1 to 2"]


@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 1)), min_size=1, max_size=5))
def test_each_new_signature_after_the_first_has_one_cause(calls):
    step = new_step()
    with tj.compile_report() as report:
        for length, config in calls:
            step(X[:length], config)
    assert report.compiles == len(set(calls)) == len(causes(report)) + 1
    assert all("The shape of `batch`" in cause or "`config`" in cause for cause in causes(report))


def test_nnx_attributes_have_their_names():
    from flax import nnx

    model = nnx.Sequential(nnx.BatchNorm(8, rngs=nnx.Rngs(0)))

    @nnx.jit
    def apply(model, x):
        return model(x)

    with tj.compile_report() as report:
        apply(model, X[None])
        model.eval()
        apply(model, X[None])
    (cause,) = causes(report)
    assert "`model.layers[0].use_running_average` changed from False to True" in cause
    assert (report.functions[0].name, report.functions[0].file) == ("apply", __file__)


def test_equinox_arguments_have_their_names():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Linear(8, 2, key=jax.random.key(0))

    @eqx.filter_jit
    def apply(model, x, scale):
        return model(x) * scale

    with tj.compile_report() as report:
        apply(model, X, 1.0)
        apply(model, X, 2.0)
    (cause,) = causes(report)
    assert "static value `scale` changed from 1.0 to 2.0" in cause and report.functions[0].file == __file__
    with pytest.raises(tj.RecompileError, match=r"dtype of `x` changed from float32\[8\] to int32"), tj.no_recompile():
        apply(model, X.astype(np.int32), 2.0)


def test_a_value_that_cannot_be_described_does_not_stop_the_program():
    class Hostile(int):
        def __repr__(self):
            raise RuntimeError("no repr")

    with tj.compile_report() as report:
        close(new_step()(X, Hostile(1)), X)
    (row,) = report.functions
    assert (row.name, row.compiles) == ("step", 1) and "no repr" in row.hints[0]


def test_the_guard_names_a_line_outside_jit_and_ignores_other_threads():
    step, x = new_step(), jax.device_put(np.ones(41, np.float32))
    with tj.no_recompile():
        thread = threading.Thread(target=step, args=[X])
        thread.start()
        thread.join()
        step(X)
        with pytest.raises(tj.RecompileError, match=r"outside jit, at .*test_causes.py:\d+"):
            jnp.cosh(x)
