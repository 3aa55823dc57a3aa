"""Tiny models with every kind of layer, and the arithmetic of the formulas that a trace prints."""

import functools
import re

import jax.numpy as jnp
import numpy as np
from helpers import byte_model

import transformer as tj
from transformer.sublayers.clamped_experts import ClampedExperts
from transformer.sublayers.gemma_attention import GemmaAttention
from transformer.sublayers.gemma_feed_forward import GemmaFeedForward

TEXT = "a cat sat"
ROTARY = dict(positions="rotary", norm="rms", bias=False, gated=True, activation="silu", head_dim=8)


def running_sum(params, x, config, call):
    call.keep(call.state + x.sum(1))
    return jnp.cumsum(x, 1)


SUM = tj.Part("<b>sum", lambda config: {}, running_sum, lambda config, batch: jnp.zeros((batch, config.d_model)))
GEMMA_MLP = dict(expert_width=8, embedding_width=4)
MODELS = {
    "hybrid": dict(
        ROTARY,
        num_layers=3,
        attention_part=(tj.GatedDeltaNet(heads=2, key_heads=1), tj.GatedAttention(rope_fraction=0.5), SUM),
        num_kv_heads=2,
        num_experts=(0, 4, 0),
        feed_forward_part=(None, tj.RoutedExperts(shared=8, shared_gate=True), None),
    ),
    "sinks": dict(
        ROTARY, attention_part=tj.SinkAttention(), window=(3, None), num_experts=4, feed_forward_part=ClampedExperts()
    ),
    "latent": dict(
        ROTARY,
        attention_part=tj.LatentAttention(kv_rank=6, rope_dim=2, value_dim=5, mscale_all_dim=1.0),
        rope_scaling="yarn",
        rope_factor=4.0,
        num_experts=4,
        feed_forward_part=tj.RoutedExperts(shared=8, scoring="sigmoid", groups=2, scale=2.5),
    ),
    "gemma4": dict(
        ROTARY,
        num_layers=3,
        head_dim=(4, 8, 4),
        num_kv_heads=(2, 1, 2),
        window=(3, None, 3),
        attention_scale=1.0,
        qk_norm=True,
        norm_position="both",
        num_experts=4,
        attention_part=(GemmaAttention(sharing="lends"), GemmaAttention(0.5, True), GemmaAttention(sharing="borrows")),
        feed_forward_part=(GemmaFeedForward(**GEMMA_MLP, embeds=True), *[GemmaFeedForward(**GEMMA_MLP)] * 2),
    ),
    "capped": dict(
        ROTARY,
        num_layers=4,
        scan=True,
        positions=("rotary", "none"),
        num_heads=(4, 2),
        attention_part=(tj.PartialRope(0.25), None),
        attention_cap=1.5,
        attention_scale=12**-0.5,
        logit_cap=3.0,
        num_experts=(0, 4),
    ),
    "t5": dict(positions="none", relative_buckets=8, attention_scale=1.0, encoder_layers=1, start_token=256),
}


@functools.cache
def traced(name):
    model = byte_model(**MODELS[name])
    return model, model.trace(TEXT, target="le chat 1" if name == "t5" else None)


def captured(name, site, layer):
    """One layer's site, from `forward`."""
    model, trace = traced(name)
    source = None if trace.source is None else [trace.source.ids]
    out = tj.forward(model.params, [trace.ids], model.config, source=source, capture={site: [layer]}, logits=None)
    return np.asarray(out.activations[site][0, 0])


def by_formula(text, products, bias=0.0):
    """The scores that the line "score = ..." in this text gives."""
    formula = re.search(r"score = (.*)", text)[1].replace("query · key", "products")
    formula = re.sub(r"√(\d+)", r"\1**0.5", formula).replace("÷", "/").replace("×", "*")
    return eval(formula, {"tanh": np.tanh, "products": products, "bias": bias})
