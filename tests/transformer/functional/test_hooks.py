import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import MODERN, SMALL, byte_model, close, normal, random_params, random_tokens

import transformer as tj
from transformer import Edit
from transformer.functional.call import Call
from transformer.functional.hooks import SITES
from transformer.profiling import on_compile, program_bytes

CONFIG = SMALL.replace(num_layers=3, num_kv_heads=2)
PARAMS, TOKENS = random_params(CONFIG), random_tokens((2, 6))


def captured(config=CONFIG, params=PARAMS, capture=tuple(SITES), **options):
    return jax.device_get(tj.forward(params, TOKENS, config, capture=capture, **options).activations)


def test_each_stage_recomputes_from_the_one_before():
    sites = captured()
    before = sites.pop("embed")
    for index in range(3):
        p, at = reference.wide(tj.layer_params(PARAMS, index)), {site: x[index] for site, x in sites.items()}
        for name in "qkv":
            close(
                at[name].reshape(2, 6, -1),
                reference.dense(p["attn"][name], reference.norm(p["attn_norm"], before, CONFIG)),
            )
        close(at["attn_scores"], np.einsum("bthk,bshk->bhts", at["q"], at["k"].repeat(2, 2)) / 2)
        close(at["attn_weights"], reference.softmax(np.where(np.tri(6), at["attn_scores"], -np.inf)))
        close(at["head_out"], np.einsum("bhts,bshk->bthk", at["attn_weights"], at["v"].repeat(2, 2)))
        close(at["attn_out"], reference.dense(p["attn"]["out"], at["head_out"].reshape(2, 6, 16)))
        close(at["resid_mid"], before + at["attn_out"])
        up = reference.dense(p["mlp"]["up"], reference.norm(p["mlp_norm"], at["resid_mid"], CONFIG))
        close(at["mlp_hidden"], reference.ACTIVATIONS["gelu"](up))
        close(at["mlp_out"], reference.dense(p["mlp"]["down"], at["mlp_hidden"]))
        close(at["resid"], at["resid_mid"] + at["mlp_out"])
        before = at["resid"]
    close(tj.logit_lens(PARAMS, before, CONFIG), tj.forward(PARAMS, TOKENS, CONFIG).logits)


def test_hooks_under_scan_remat_and_a_mesh():
    edits = [
        Edit.scale("attn_weights", 0.5, layers=1, heads=[0, 3]),
        Edit.add("resid", normal(16), layers=-3, positions=2),
    ]
    everything = captured(edits=edits)
    sharded = jax.device_put(PARAMS, tj.param_shardings(CONFIG, tj.make_mesh(1, 2, 2, devices=jax.devices()[:4])))
    chosen = captured(
        CONFIG.replace(scan=True, remat="full"), sharded, {"resid": [2, 0], "q": -1, "v": None}, edits=edits
    )
    close(chosen, {"resid": everything["resid"][[2, 0]], "q": everything["q"][-1:], "v": everything["v"]})


def test_an_edit_touches_only_what_it_selects():
    plain, where = captured()["head_out"], dict(layers=2, heads=1, positions=[0, 4])
    donor = normal(*plain.shape)
    cases = [
        (Edit.zero("head_out", **where), 0 * plain),
        (Edit.replace("head_out", donor, **where), donor),
        (Edit.add("head_out", donor[0, 0, 0, 0], **where), plain + donor[0, 0, 0, 0]),
        (Edit.apply("head_out", jnp.tanh, **where), np.tanh(plain)),
    ]
    for edit, changed in cases:
        expected = plain.copy()
        expected[2, :, [0, 4], 1] = changed[2, :, [0, 4], 1]
        close(captured(capture="head_out", edits=[edit])["head_out"], expected)


def test_grad_and_vmap_through_an_edit():
    def logit(factor, layer):
        edits = [Edit.scale("mlp_out", factor, layers=layer)]
        return tj.forward(PARAMS, TOKENS, CONFIG.replace(scan=True, remat="full"), edits=edits).logits[0, -1, 3]

    def by_hand(factor, layer):
        params = reference.wide(PARAMS)
        for weight in params["blocks"]["mlp"]["down"].values():
            weight[layer] *= factor
        return reference.logits(params, TOKENS[0], CONFIG)[-1, 3]

    slopes = jax.jit(jax.vmap(jax.grad(logit), (None, 0)))(1.0, jnp.arange(3))
    close(slopes, np.array([(by_hand(1 + 1e-6, i) - by_hand(1 - 1e-6, i)) / 2e-6 for i in range(3)]), 1e-4)


def test_without_hooks_the_program_is_the_same(monkeypatch):
    def program():
        jax.clear_caches()
        return jax.jit(lambda p: tj.forward(p, TOKENS, MODERN).logits).lower(random_params(MODERN)).as_text()

    with_taps = program()
    monkeypatch.setattr(Call, "tap", lambda self, site, x: x)
    assert program() == with_taps
    jax.clear_caches()


def test_capturing_one_layer_of_48_costs_about_one():
    config, tokens = SMALL.replace(num_layers=48, max_len=256), random_tokens((1, 256))

    def size(capture):
        return program_bytes(
            jax.jit(lambda p: tj.forward(p, tokens, config, capture=capture)).lower(random_params(config)).compile()
        )

    assert size({"attn_weights": 20}) - size(()) <= 2.1 * (4 * 256 * 256 * 4)


def test_a_patching_sweep_compiles_once_and_equals_single_edits():
    def metric(logits):
        return logits[:, 3].sum()

    corrupted, names = random_tokens((2, 6), seed=1), []
    with on_compile(lambda name, _: names.append(name)):
        sweep = tj.patching_sweep(PARAMS, TOKENS, corrupted, CONFIG, metric, over="positions")
    assert sweep.shape == (3, 6) and len(names) == 1
    for layer, position in [(0, 2), (1, 4)]:
        edit = Edit.replace("resid", captured()["resid"][layer], layers=layer, positions=position)
        close(sweep[layer, position], metric(tj.forward(PARAMS, corrupted, CONFIG, edits=[edit]).logits[:, -1]))
    close(sweep[2, 5], metric(tj.forward(PARAMS, TOKENS, CONFIG).logits[:, -1]))


@pytest.mark.slow
def test_edits_apply_during_generation():
    model = byte_model()
    edits = [Edit.add("resid", 9 * normal(16), layers=0, positions=[1, 5])]
    (steered,) = model.generate("abc", max_new_tokens=6, temperature=0, edits=edits)
    logits = tj.forward(model.params, [[*b"abc", *steered.tokens]], model.config, edits=edits).logits
    assert (
        steered.tokens
        == logits[0, 2:-1].argmax(-1).tolist()
        != model.generate("abc", max_new_tokens=6, temperature=0)[0].tokens
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: dict(capture=["residual"]), "Unknown site 'residual'. The sites are: embed, q"),
        (lambda: dict(capture={"q": 3}), "Layer 3"),
        (lambda: dict(capture={"q": []}), "no layer"),
        (lambda: dict(edits=[Edit.zero("q", layers=-4)]), "Layer -4"),
        (lambda: dict(edits=[Edit.zero("k", heads=2)]), "Head 2"),
        (lambda: dict(edits=[Edit.zero("resid", heads=0)]), "no heads"),
        (lambda: dict(edits=[Edit.zero("resid", positions=6)]), "Position 6"),
        (lambda: dict(edits=[Edit.add("resid", np.ones(5))]), "does not fit"),
        (lambda: dict(config=CONFIG.replace(attention="blockwise")), "only in plain"),
    ],
)
def test_a_hook_that_would_do_nothing_is_refused(options, message):
    with pytest.raises(tj.UserError, match=message):
        captured(**options())


def test_a_trace_holds_the_models_numbers_and_keeps_text_as_text():
    model, text = byte_model(num_kv_heads=2), "a <b>\x1b[2J 😀 cat"
    trace = model.trace(text, compare="the cat")
    chances = reference.softmax(reference.logits(model.params, trace.ids, model.config))
    close([top[0][1] for top in trace.predictions[-1]], chances.max(1).tolist())
    close(trace.token_rows + trace.position_rows, trace.activations["embed"])
    close(trace.activations["raw_scores"] / 2, trace.activations["attn_scores"])
    assert trace.similarity["cat"][0] == pytest.approx(1) and trace.similarity["cat"][-1] < 0.99
    shown = trace.render(layer=1, head=3, token=2)
    assert f"{trace.activations['attn_weights'][1, 3, 2, 1]:.3f}" in shown and "\x1b" not in shown and "😀" in shown
    assert not re.search("<b>|\x1b|https?:", trace.html()) and "<script" not in trace._repr_html_()
    with pytest.raises(tj.UserError, match="1 to 64 tokens, and the text has 65"):
        model.trace("x" * 65)
