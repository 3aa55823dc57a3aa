"""The model in float64 NumPy, one sequence and one head at a time. It shares no code with the library."""

import math

import jax
import numpy as np

ACTIVATIONS = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def dense(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def norm(p, x, c, kind=None):
    if (kind or c.norm) == "layer":
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + c.norm_eps) * p["scale"] + p.get("bias", 0)


def rotate(x, c):
    half = x.shape[1] // 2
    angles = np.outer(np.arange(len(x)) / c.rope_factor, c.rope_theta ** (-np.arange(half) / half))
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)
    return np.hstack([turned.real, turned.imag])


def bucket(offset, c):
    """T5's bucket of a key that stands `offset` places after its query."""
    count = c.relative_buckets if c.causal else c.relative_buckets // 2
    first, distance, near = (count if offset > 0 and not c.causal else 0), abs(offset), count // 2
    if distance >= near:
        distance = near + int(math.log(distance / near) / math.log(c.relative_distance / near) * (count - near))
    return first + min(distance, count - 1)


def capped(x, cap):
    return x if cap is None else cap * np.tanh(x / cap)


def attention(p, x, c, context=None):
    source = x if context is None else context
    qs = np.split(dense(p["q"], x), c.num_heads, 1)
    ks, vs = (np.split(dense(p[name], source), c.kv_heads, 1) for name in "kv")
    outputs = []
    for head, q in enumerate(qs):
        k, v = (x[head * c.kv_heads // c.num_heads] for x in (ks, vs))
        if c.qk_norm:
            q, k = norm(p["q_norm"], q, c, "rms"), norm(p["k_norm"], k, c, "rms")
        if c.positions == "rotary" and context is None:
            q, k = rotate(q, c), rotate(k, c)
        scores = capped(q @ k.T * (c.attention_scale or q.shape[1] ** -0.5), c.attention_cap)
        for t, s in np.ndindex(scores.shape):
            if "relative" in p:
                scores[t, s] += p["relative"]["table"][bucket(s - t, c), head]
            if c.score_mod:
                scores[t, s] = c.score_mod(scores[t, s], head, t, s)
            if context is None and ((c.causal and s > t) or (c.window and abs(t - s) >= c.window)):
                scores[t, s] = -np.inf
        outputs.append(softmax(scores) @ v)
    return dense(p["out"], np.hstack(outputs))


def experts(p, x, c):
    y = np.zeros_like(x)
    for t, chances in enumerate(softmax(x @ p["router"])):
        chosen = np.argsort(-chances, kind="stable")[: c.experts_per_token]
        for e in chosen:
            own = {name: {"kernel": matrices[e]} for name, matrices in p["experts"].items()}
            y[t] += chances[e] / (chances[chosen].sum() if c.normalize_gates else 1) * feed_forward(own, x[t], c)
    return y


def feed_forward(p, x, c):
    act = ACTIVATIONS[c.activation]
    return dense(p["down"], act(dense(p["gate"], x)) * dense(p["up"], x) if c.gated else act(dense(p["up"], x)))


def wide(params):
    return jax.tree.map(lambda x: np.asarray(x, np.float64), params)


def block(layer, x, c, encoded, is_first):
    parts = {"attn": attention, "mlp": experts if c.num_experts else feed_forward}
    parts["cross"] = lambda p, x, c: attention(p, x, c.replace(score_mod=None), encoded)
    for name in ("attn", "mlp") if encoded is None else ("attn", "cross", "mlp"):
        if c.norm_position == "post":
            x = norm(layer[f"{name}_norm"], x + parts[name](layer[name], x, c), c)
            continue
        if c.norm_position == "output":
            x = x + norm(layer[f"{name}_norm"], parts[name](layer[name], x, c), c)
            continue
        is_bare = is_first and name == "attn" and not c.first_norm
        update = parts[name](layer[name], x if is_bare else norm(layer[f"{name}_norm"], x, c), c)
        x = x + (norm(layer[f"{name}_out_norm"], update, c) if c.norm_position == "both" else update)
    return x


def layer_weights(blocks, index):
    for name, stack in blocks.items():
        if name.startswith("layers_"):
            spans = [[int(end) for end in span.split("-")] for span in name.split("_")[1:]]
            held = [layer for span in spans for layer in range(span[0], span[-1] + 1)]
            if index in held:
                return layer_weights(stack, held.index(index))
    return jax.tree.map(lambda w: w[index], blocks)


def hidden(p, rows, c, encoded=None):
    x = rows * c.embed_scale
    if c.positions == "learned":
        x += p["embed"]["positions"][: len(x)]
    if c.positions == "sinusoidal":
        for t, d in np.ndindex(x.shape):
            x[t, d] += (math.cos if d % 2 else math.sin)(t / 10_000 ** ((d - d % 2) / c.d_model))
    if c.num_token_types:
        x += p["embed"]["types"][0]
    if c.embed_norm:
        x = norm(p["embed"]["norm"], x, c)
    for index in range(c.num_layers):
        layer = layer_weights(p["blocks"], index)
        if c.relative_buckets:
            layer["attn"]["relative"] = p["relative"]
        patterns = {name: value for name, value in vars(c).items() if isinstance(value, tuple) and name != "labels"}
        own = {name: value[index % len(value)] for name, value in patterns.items()}
        x = block(layer, x, c.replace(**own), encoded, index == 0)
    return norm(p["final_norm"], x, c) if c.final_norm else x


def encode(params, source, c):
    p = wide(params)
    return hidden(p["encoder"], p["embed"]["tokens"][source], c.replace(causal=False, num_layers=c.encoder_layers))


def logits(params, tokens, c, source=None):
    p = wide(params)
    x = hidden(p, p["embed"]["tokens"][tokens], c, None if source is None else encode(p, source, c)) * c.logit_scale
    if c.head == "mlm":
        x = norm(p["head"]["norm"], ACTIVATIONS[c.activation](dense(p["head"]["transform"], x)), c)
    table = p["embed" if c.tie_embeddings else "head"]["tokens"]
    return capped(x @ table.T + p.get("head", {}).get("bias", 0), c.logit_cap)


def log_probs(params, tokens, c):
    """log p(tokens[t + 1] | tokens[: t + 1]) for each t."""
    return np.log(softmax(logits(params, np.array(tokens[:-1]), c)))[np.arange(len(tokens) - 1), tokens[1:]]
