"""All of the cuDNN path but the card: our calls, and JAX's own wrapper, on stand-ins for the two kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, close, normal, random_params, random_tokens
from jax._src.cudnn import fused_attention_stablehlo as lib
from stand_ins import A100, H100, pretending

import transformer as tj
from transformer.devices import Chip
from transformer.kernels import cudnn_calls, cudnn_packed
from transformer.kernels.choice import Needs, choose_backend
from transformer.kernels.cudnn_calls import Limits, Rule

CONFIG = SMALL.replace(head_dim=8, num_layers=1, attention="cudnn")
INDEX = np.arange(32)
GAPS = np.stack([INDEX < 20, (INDEX > 4) & (INDEX % 7 > 0)])
DOCUMENTS = np.stack([INDEX // 13, INDEX // 30])
CASES = {
    "causal, grouped heads, window": ({"num_kv_heads": 2, "window": 5}, {}),
    "padding": ({"causal": False}, {"mask": GAPS}),
    "documents, grouped heads": ({"num_kv_heads": 2}, {"segment_ids": DOCUMENTS}),
    "an empty row": ({}, {"mask": np.stack([INDEX < 0, INDEX > 3])}),
    "documents and padding": ({"causal": False}, {"segment_ids": DOCUMENTS, "mask": np.stack([INDEX < 20] * 2)}),
    "more documents than slots": ({}, {"segment_ids": np.stack([INDEX // 3, INDEX // 2])}),
    "scattered documents": ({"window": 4}, {"segment_ids": np.stack([INDEX % 3, -INDEX // 9]), "mask": GAPS}),
    "a two-sided window": ({"causal": False, "window": 5}, {"mask": GAPS}),
    "a pattern": ({}, {"attention_mask": normal(2, 32, 32) > 0}),
}


@pytest.fixture
def h100():
    with pretending(H100):
        yield


def attention_and_gradients(config, inputs):
    params, x = tj.layer_params(random_params(config), 0)["attn"], normal(2, 32, 16)

    def total(params, x):
        out = tj.multi_head_attention(params, x, config, **inputs)
        return (out * normal(2, 32, 16, seed=3)).sum(), out

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))(params, x)


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.slow] * (i > 2)) for i, c in enumerate(CASES)])
def test_it_matches_plain_attention(h100, case):
    changes, inputs = CASES[case]
    config = CONFIG.replace(**changes)
    close(attention_and_gradients(config, inputs), attention_and_gradients(config.replace(attention="plain"), inputs))


def loss_and_gradients(config, batch, **more):
    gradient = jax.value_and_grad(lambda params, batch: tj.language_model_loss(params, batch | more, config))
    return jax.jit(gradient)(random_params(config), batch)


@pytest.mark.parametrize(
    ("cudnn", "workspace"),
    [
        (91900, 2**32),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(91900, 1), (92500, 2**32), (92500, 1)]),
    ],
)
def test_known_documents_need_no_branch_in_one_call_or_in_several(cudnn, workspace, monkeypatch):
    monkeypatch.setattr(cudnn_packed, "WORKSPACE_BYTES", workspace)
    batch = {"tokens": random_tokens((2, 32)), "targets": random_tokens((2, 32), seed=1)}
    batch |= {"segment_ids": np.stack([INDEX // 7, INDEX // 30]), "mask": np.stack([INDEX < 32, INDEX < 20])}
    expected = loss_and_gradients(CONFIG.replace(attention="plain"), batch)
    with pretending(H100, cudnn):
        close(loss_and_gradients(CONFIG, batch, max_segments=8), expected)
        traced = jax.make_jaxpr(lambda: loss_and_gradients(CONFIG, batch, max_segments=8))()
    assert not {"cond", "while"} & {equation.primitive.name for equation in equations(traced.jaxpr)}


@pytest.mark.parametrize("segments", [INDEX // 7, -INDEX // 20], ids=["too many", "out of order"])
def test_a_wrong_max_segments_is_refused_and_under_jit_gives_nan(segments):
    config, tokens = CONFIG.replace(attention="plain"), random_tokens((1, 32))

    def logits(segments):
        return tj.forward(random_params(config), tokens, config, segment_ids=segments, max_segments=4).logits

    with pytest.raises(tj.UserError, match="max_segments=4 needs rows"):
        logits(segments[None])
    assert np.isnan(jax.jit(logits)(segments[None])).all()


@pytest.mark.parametrize(
    ("chip", "cudnn", "size", "length", "obstacle"),
    [
        (H100, 91900, 256, 128, None),
        (A100, 91900, 256, 128, "up to 128"),
        (Chip("gpu", "10.0"), 92900, 256, 128, "up to 128"),
        (H100, 91400, 64, 128, "9.15 or newer"),
        (H100, 92500, 64, 192, "9.26 or newer for a length of 192"),
        (H100, 92600, 64, 192, None),
        (A100, 91900, 64, 192, None),
    ],
)
def test_known_faults_of_cudnn_are_avoided(chip, cudnn, size, length, obstacle, monkeypatch):
    monkeypatch.setattr(lib, "check_cudnn_version", lambda: cudnn)
    backend, reason = choose_backend(tj.Config(dtype="bfloat16", head_dim=size), Needs(chip, length))
    assert (backend, True) == ("plain" if obstacle else "cudnn", (obstacle or "") in reason)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                yield from equations(inner)


def kernel_calls(config, inputs):
    """Whether each forward and each backward call of a training step has a bias, and asks for its gradient."""
    batch = {"tokens": random_tokens((2, 32)), "targets": random_tokens((2, 32))} | inputs
    traced = jax.make_jaxpr(jax.grad(tj.language_model_loss), static_argnums=2)(random_params(config), batch, config)
    found = list(equations(traced.jaxpr))
    kernels = (lib._dot_product_attention_fwd_p, lib._dot_product_attention_bwd_p)
    return [[call.params["variadic_args"] for call in found if call.primitive is kernel] for kernel in kernels]


@pytest.mark.parametrize(
    ("chip", "cudnn", "inputs", "dense"),
    [
        (H100, 91800, {"segment_ids": DOCUMENTS}, False),
        (H100, 91701, {"segment_ids": DOCUMENTS}, True),
        (A100, 91900, {"mask": GAPS}, False),
        (A100, 91900, {"segment_ids": DOCUMENTS}, True),
    ],
)
def test_a_bias_is_the_last_resort_and_is_never_differentiated(chip, cudnn, inputs, dense):
    with pretending(chip, cudnn):
        forward, backward = kernel_calls(CONFIG, inputs)
    assert set(forward) == set(backward) == {(dense, False)}


@pytest.mark.parametrize(("remat", "runs"), [("dots", 1), ("attention", 1), ("full", 2)])
def test_remat_keeps_what_the_kernel_made(h100, remat, runs):
    assert len(kernel_calls(CONFIG.replace(remat=remat), {})[0]) == runs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mask", "segment_ids"])
def test_vmap_over_a_masked_forward(h100, name):
    params, tokens = random_params(CONFIG), random_tokens((3, 2, 32))
    masks = np.stack([np.roll(GAPS if name == "mask" else DOCUMENTS, shift, 1) for shift in (0, 1, 5)])

    def run(config):
        def total(params, tokens, mask):
            hidden = tj.forward(params, tokens, config, **{name: mask}).hidden
            return jnp.where((mask > 0)[..., None], hidden * normal(2, 32, 16), 0).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(total), (None, 0, 0)))(params, tokens, masks)

    close(run(CONFIG), run(CONFIG.replace(attention="plain")), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("own_mesh", [False, True])
def test_two_key_heads_on_four_devices_and_a_mesh_of_the_users(h100, own_mesh):
    config = CONFIG.replace(num_kv_heads=2)
    auto = (jax.sharding.AxisType.Auto,)
    mesh = jax.make_mesh((2,), ("data",), auto, devices=jax.devices()[:2]) if own_mesh else tj.make_mesh(tensor=4)
    expected = attention_and_gradients(config.replace(attention="plain"), {"segment_ids": DOCUMENTS})
    with jax.set_mesh(mesh):
        close(attention_and_gradients(config, {"segment_ids": DOCUMENTS}), expected)


def wrapper_cases():
    """Our limits, and the same in the words of JAX's wrapper, which lists each row's documents."""
    lengths, bias = np.int32([20, 32]), jnp.asarray(normal(2, 1, 32, 32), jnp.bfloat16)
    sizes, offsets = np.int32([[13, 19, -1], [32, -1, -1]]), np.int32([[0, 13, -1, -1], [0, -1, -1, -1]])
    packed = dict(q_seqlen=sizes, kv_seqlen=sizes, q_offsets=offsets, kv_offsets=offsets)
    padded = {"mask_type": lib.MaskType.PADDING_CAUSAL}
    return {
        "whole rows": (Limits(), {"mask_type": lib.MaskType.CAUSAL}),
        "bias": (Limits(bias=bias), {"mask_type": lib.MaskType.CAUSAL, "bias": bias}),
        "lengths": (Limits(lengths=lengths), padded | dict(q_seqlen=lengths, kv_seqlen=lengths)),
        "documents": (Limits(starts=jnp.int32([0, 13, 32, 64, 64, 64, 64])), padded | packed),
    }


@pytest.mark.parametrize("case", ["whole rows", "bias", "lengths", "documents"])
def test_our_calls_are_those_of_jaxs_wrapper(case, monkeypatch):
    assert cudnn_calls.is_known()
    monkeypatch.setattr(lib, "check_cudnn_version", lambda: 92600)
    monkeypatch.setattr(lib, "check_compute_capability", lambda wanted: True)
    limits, options = wrapper_cases()[case]
    rule = Rule(True, None if case == "bias" else 9)
    q, k, v, grad = (jnp.asarray(normal(2, 32, 4, 8, seed=seed), jnp.bfloat16) for seed in range(4))

    def theirs(q, k, v):
        return lib.dot_product_attention(q, k, v, scale=8**-0.5, seed=0, sliding_window_length=rule.window, **options)

    @jax.jit
    def both_ways(q, k, v):
        out, statistics = cudnn_calls.forward(rule, True, q, k, v, limits)
        expected, pull_back = jax.vjp(theirs, q, k, v)
        return [out, *cudnn_calls.backward(rule, q, k, v, limits, out, statistics, grad)], [expected, *pull_back(grad)]

    for found, expected in zip(*both_ways(q, k, v), strict=True):
        assert np.isfinite(np.float32(found[:, :20])).all()
        np.testing.assert_array_equal(np.float32(found), np.float32(expected))

    calls = []
    monkeypatch.setattr(lib._dot_product_attention_fwd_p, "bind", lambda *a, **kw: calls.append((a, kw)) or [q])
    theirs(q, k, v)
    ((operands, settings),) = calls
    for ours, wrappers in zip(cudnn_calls._operands(q, k, v, limits), operands, strict=True):
        np.testing.assert_array_equal(ours, wrappers, strict=True)
    ignored = {"is_training": False, "variadic_args": None}  # jax 0.10 would differentiate the bias
    assert cudnn_calls._settings(rule, q, limits) | ignored == settings | ignored
