"""What a trace says of each kind of layer is what the model computed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import byte_model, close
from traced_models import MODELS, TEXT, by_formula, captured, traced

import transformer as tj

EACH = [pytest.param(name, marks=[] if name == "hybrid" else [pytest.mark.slow]) for name in MODELS]


def at(trace, layer):
    return {site: x[layer] for site, x in trace.activations.items() if site != "embed" and x[layer] is not None}


def said(trace, layer):
    return " ".join(trace.render(layer=layer).split())


def weights_of(name, layer):
    return reference.layer_weights(reference.wide(traced(name)[0].params["blocks"]), layer)


def table(section):
    """The single numbers in each row of the keys' table, by the row's position or else its name."""
    rows = re.findall(r"^ +(\d+(?= )|\(.*?\))(.*)", section.split("\n  #")[1], re.MULTILINE)
    return {name: [float(x) for x in re.findall(r"-?\d+\.\d{3}\b", rest)] for name, rest in rows}


@pytest.mark.parametrize("name", EACH)
def test_the_printed_formula_gives_the_printed_scores_and_weights(name):
    _, trace = traced(name)
    attentions = [(layer, "", 1) for layer in range(len(trace.layers)) if "attn_weights" in at(trace, layer)]
    attentions += [(1, "cross_", 2)] if trace.source else []
    assert attentions
    for layer, prefix, place in attentions:
        sites, section = at(trace, layer), trace.render(layer=layer, head=1, token=8).split("\n\n")[place]
        q, k, v, scores, weights = (sites[prefix + site] for site in ("q", "k", "v", "attn_scores", "attn_weights"))
        k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
        products = np.einsum("thk,shk->hts", q, k)
        close(by_formula(section, products, sites.get("position_bias")), scores)
        close(np.einsum("hts,shv->thv", weights, v), sites[f"{prefix}head_out"])

        seen = np.ones(len(k), bool) if prefix else trace.visible_by_layer[layer, 8]
        sink = weights_of(name, layer)["attn"].get("sinks", np.full(2, -np.inf))[1]
        shares = reference.softmax(np.append(np.where(seen, scores[1, 8], -np.inf), sink))
        printed = table(section)
        keys = [int(row) for row in printed if row.isdigit()]
        terms = [products, scores] if prefix or name != "t5" else [products, sites["position_bias"], scores]
        expected = np.stack([*(term[1, 8] for term in terms), shares[:-1]], 1)[keys]
        np.testing.assert_allclose([printed[str(key)] for key in keys], expected, atol=6e-4)
        assert len(keys) == min(8, seen.sum()) and ("(sink)" in printed) == (name == "sinks")
        *parts, total = (row[-1] for row in printed.values())
        assert sum(parts) == pytest.approx(1, abs=5e-3) and total == 1
        if name == "sinks":
            assert printed["(sink)"] == pytest.approx([sink, shares[-1]], abs=6e-4) and shares[-1] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_trace_holds_what_forward_computes(name):
    model, trace = traced(name)
    source = trace.source and [trace.source.ids]
    out = tj.forward(model.params, [trace.ids], model.config, source=source, capture="resid")
    close(trace.activations["resid"], out.activations["resid"][:, 0])
    close([top[0][1] for top in trace.predictions[-1]], reference.softmax(np.array(out.logits[0])).max(1).tolist())
    close(trace.activations["attn_weights"][1], captured(name, "attn_weights", 1))
    for layer in range(1, len(trace.layers)):
        sites = at(trace, layer)
        updates = sum(sites.get(site, 0) for site in ("attn_out", "cross_out", "mlp_out", "per_layer_out"))
        close((at(trace, layer - 1)["resid"] + updates) * sites.get("layer_scale", 1), sites["resid"])


def test_recurrent_layers_claim_no_attention_weights():
    _, trace = traced("hybrid")
    assert [x is None for x in trace.activations["attn_weights"]] == [True, False, True]
    assert trace.visible_by_layer.any((1, 2)).tolist() == [False, True, False]
    for layer in (0, 2):
        section = " ".join(trace.render(layer=layer, head=1).split("\n\n")[1].split())
        assert "has no attention weights" in section and not re.search("score|softmax|total", section)
    assert "custom part '<b>sum'" in said(trace, 2) and "<b>" not in trace.html()
    with pytest.raises(tj.UserError, match="no head 2 in layer 0"):
        trace.render(head=2)


def test_the_printed_delta_rule_gives_the_printed_output():
    _, trace = traced("hybrid")
    sites, state = at(trace, 0), np.zeros((8, 8))
    section = trace.render(head=1).split("\n\n")[1]
    assert "state += beta × outer(key, value - key · state)" in section
    for token in range(len(TEXT)):
        query, key, value, beta, log_decay = (
            sites[f"delta_{x}"][token, 1] for x in ("q", "k", "v", "beta", "log_decay")
        )
        state = np.exp(log_decay) * state
        state += beta * np.outer(key, value - key @ state)
    close(query @ state, sites["delta_out"][-1, 1])
    assert f"{np.exp(log_decay):.3f}  {beta:.3f}" in section
    shown = re.search(r"query · state  \[(.*) …", section)[1]
    np.testing.assert_allclose(np.array(shown.split(), float), (query @ state)[:3], atol=6e-3)


def test_the_gated_output_is_what_the_layer_projects():
    sites, out = at(traced("hybrid")[1], 1), weights_of("hybrid", 1)["attn"]["out"]
    gated = sites["head_out"] * sites["attn_gate"]
    close(reference.dense(out, gated.reshape(len(TEXT), -1)), sites["attn_out"])
    assert f"= gated output [ {' '.join(f'{x:.2f}' for x in gated[-1, 0, :3])}" in said(traced("hybrid")[1], 1)


@pytest.mark.parametrize("name", [each for each in EACH if each.values[0] in ("hybrid", "latent", "capped")])
def test_the_printed_experts_and_weights_give_the_layers_update(name):
    _, trace = traced(name)
    sites, weights, config = at(trace, 1), weights_of(name, 1), trace.config.layer(1)
    x, total = reference.norm(weights["mlp_norm"], sites["resid_mid"][-1], config), 0
    rows = re.findall(r"^  (\d|shared) +(\S+ +)?(\d\.\d+) *█*$", trace.render(layer=1).split("\n\n")[2], re.MULTILINE)
    for expert, logit, weight in rows:
        if expert == "shared":
            own = weights["mlp"]["shared"]
        else:
            own = {key: {"kernel": matrices[int(expert)]} for key, matrices in weights["mlp"]["experts"].items()}
            assert float(logit) == pytest.approx(x @ weights["mlp"]["router"][:, int(expert)], abs=6e-4)
        total += float(weight) * reference.feed_forward(own, x, config)
    close(total, sites["mlp_out"][-1], 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "phrase", "layers"),
    [
        ("hybrid", "partial RoPE, which rotates 4 of 8", [1]),
        ("hybrid", "4 query heads share 2", [1]),
        ("sinks", "fewer than 3 positions", [0]),
        ("sinks", "after RoPE", [0, 1]),
        ("latent", "latent of 6 dimensions, except the keys' last 2", [0, 1]),
        ("latent", "sigmoid of its logits, normalised over the chosen experts, times 2.5", [0, 1]),
        ("gemma4", "rotates 4 of 8", [1]),
        ("gemma4", "same projection", [1]),
        ("gemma4", "keys and values are those of layer 0", [2]),
        ("gemma4", "√", []),
        ("capped", "NoPE", [1, 3]),
        ("capped", "rotates 2 of 8", [0, 2]),
        ("capped", "score = 1.5 × tanh(query · key ÷ √12 ÷ 1.5)", [0, 1, 2, 3]),
        ("capped", "(MoE)", [1, 3]),
        ("t5", "relative position bias", [0, 1]),
        ("t5", "NoPE", []),
        ("t5", "√", []),
    ],
)
def test_only_the_layers_that_do_a_thing_say_so(name, phrase, layers):
    _, trace = traced(name)
    assert [layer for layer in range(len(trace.layers)) if phrase in said(trace, layer)] == layers


@pytest.mark.slow
def test_a_layer_that_borrows_shows_its_lenders_keys_and_the_bias_is_the_tables():
    sites = traced("gemma4")[1].activations
    close([sites["k"][2], sites["v"][2]], [captured("gemma4", site, 0) for site in "kv"])
    model, trace = traced("t5")
    buckets = [reference.bucket(key - 8, model.config) for key in range(9)]
    close(trace.activations["position_bias"][1, :, 8, :9], np.array(model.params["relative"]["table"])[buckets].T)


def own_softmax(params, x, config, call):
    q, k, v = (call.tap(name, tj.ops.heads(params, name, x, config)) for name in "qkv")
    scores = call.tap("attn_scores", jnp.einsum("bthk,bshk->bhts", q, k))
    weights = call.tap("attn_weights", jnp.tril(jax.nn.sigmoid(scores)))
    return call.tap("head_out", jnp.einsum("bhts,bshk->bthk", weights, v)).reshape(x.shape)


@pytest.mark.slow
def test_no_formula_is_claimed_for_a_part_that_has_its_own():
    def double(params, x, config, call):
        return 2 * call.tap("delta_out", x)  # a built-in part's site, with another meaning

    silent = tj.Part("silent", lambda config: {}, double, owns_residual=True)
    trace = byte_model(attention_part=(tj.Part("own", tj.ATTENTION.weights, own_softmax), silent)).trace(TEXT)
    total = trace.activations["attn_weights"][0][0, -1].sum()
    assert f"(total) {total:.3f}" in said(trace, 0) and total > 2 and "softmax" not in said(trace, 0)
    assert "no attention weights" in said(trace, 1) and "need not add up" in said(trace, 1)
    assert "nan" not in said(trace, 1) and trace.html()


@pytest.mark.slow
def test_the_sites_of_a_delta_layer_are_in_place_despite_padding():
    model, trace = traced("hybrid")
    tokens, mask = [[0, 0, *trace.ids]], np.arange(11)[None] > 1
    out = tj.forward(model.params, tokens, model.config, mask=mask, capture={"delta_out": [0], "delta_beta": [0]})
    close([out.activations[site][0, 0, 2:] for site in out.activations], [at(trace, 0)[x] for x in out.activations])
    edits = [tj.Edit.zero("delta_beta", positions=3)]
    padded = tj.forward(model.params, tokens, model.config, mask=mask, edits=edits).logits[:, 2:]
    close(padded, tj.forward(model.params, [trace.ids], model.config, edits=edits).logits)
    assert not np.allclose(padded, out.logits[:, 2:], atol=1e-3)
