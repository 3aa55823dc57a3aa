"""Layers with weights of their own, recurrent state, rings, sinks, latents and values that layers hand on."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import MODERN, close, normal, random_params, random_tokens

import transformer as tj
from train.data.vocabulary import byte_tokenizer
from train.recipe.file import read_recipe, to_toml
from transformer import ops, part_records
from transformer.config import from_record, to_record
from transformer.convert.hf import tables
from transformer.convert.hf.decoders import LLAMA
from transformer.convert.hf.weights import Tensors, write_weights
from transformer.inference.kept_cache import KeptCache
from transformer.plan import Run, plan_of
from transformer.trees import flatten
from transformer.weights import lora
from transformer.weights.init import init_from_spec
from transformer.weights.typed import Int8, as_arrays

TOKENS = random_tokens((2, 9))


@dataclasses.dataclass(frozen=True)
class DecayingSum(tj.PartWithSettings):
    decay: float = ops.setting(0.5, "share of the sum that each token keeps", 0, 1)
    fault: str = ""

    name = "decaying_sum"
    typed_weights = True

    def weights(self, config):
        return {"mix": ops.linear_weights((config.d_model, config.d_model), ("embed", "mlp"), False)}

    def state(self, config, batch):
        return {"sum": jnp.zeros((batch, config.d_model))}

    def apply(self, params, x, config, call):
        def step(total, token):
            row, is_real, is_first = token
            new = self.decay * jnp.where(is_first[:, None], 0, total) + row
            return jnp.where(is_real[:, None], new, total), new

        real = jnp.ones(x.shape[:2], bool) if call.real is None or self.fault == "padding" else call.real
        starts = call.starts & (self.fault != "packed")
        tokens = (each.swapaxes(0, 1) for each in (ops.linear(params["mix"], x), real, starts))
        total, sums = jax.lax.scan(step, call.state["sum"], tuple(tokens))
        call.keep(call.state if self.fault == "cache" else {"sum": total})
        return sums.swapaxes(0, 1)


HYBRID = MODERN.replace(
    num_layers=5,
    attention_part=(DecayingSum(), tj.ATTENTION),
    window=3,
    num_experts=(0, 4, 4, 4, 4),
    d_ff=(24, 8, 8, 8, 8),
)


@pytest.fixture
def built_in(monkeypatch):
    monkeypatch.setitem(part_records.BUILT_IN, "decaying_sum", f"{__name__}:DecayingSum")


@pytest.fixture(autouse=True)
def _reference_knows_the_sum(monkeypatch):
    attention = reference.attention

    def mixer(p, x, c, *context):
        if "mix" not in p:
            return attention(p, x, c, *context)
        distance = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
        return np.tril(c.attention_part.decay ** abs(distance)) @ reference.dense(p["mix"], x)

    monkeypatch.setattr(reference, "attention", mixer)


def in_numpy(params, config, rows=TOKENS):
    return np.stack([reference.logits(params, row, config) for row in rows])


def in_pieces(params, config, cuts=(7, 8), **room):
    cache, logits = tj.init_cache(config, 2, 12, **room), []
    for piece in np.split(TOKENS, cuts, 1):
        out = tj.forward(params, piece, config, cache=cache)
        cache, logits = out.cache, [*logits, out.logits]
    return jnp.concatenate(logits, 1), cache


def test_a_layer_holds_only_its_own_weights():
    blocks = random_params(HYBRID)["blocks"]
    assert set(blocks) == {"layers_0", "layers_1_3", "layers_2_4"}
    assert blocks["layers_0"]["mlp"]["up"]["kernel"].shape == (1, 16, 24)
    assert blocks["layers_2_4"]["mlp"]["experts"]["up"].shape == (2, 4, 16, 8)
    assert set(blocks["layers_2_4"]["attn"]) == {"mix"}
    for layer in (tj.layer_params({"blocks": blocks}, -2), tj.unstack_params({"blocks": blocks})["blocks"][3]):
        close(layer, jax.tree.map(lambda x: x[1], blocks["layers_1_3"]))
    assert "attn" in random_params(MODERN.replace(positions=("rotary", "none")))["blocks"]
    muon = tj.muon_axes(HYBRID)["blocks"]["layers_2_4"]
    assert muon["attn_norm"]["scale"] is None and tuple(muon["mlp"]["experts"]["up"]) == (2, 3)


def test_weights_in_another_order_of_layers_are_refused():
    params = tj.unstack_params(random_params(HYBRID))
    with pytest.raises(tj.UserError, match="do not fit"):
        tj.forward(params | {"blocks": params["blocks"][::-1]}, TOKENS, HYBRID)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(positions=("learned", "none")), "only rotary and none"),
        (dict(num_kv_heads=(2, 3)), "multiple of num_kv_heads=3"),
        (dict(attention_part=(tj.ATTENTION, "delta")), "must be a Part"),
        (dict(head_dim=(4, 8), encoder_layers=1), "cannot differ by layer"),
    ],
)
def test_layers_that_cannot_be_are_refused(change, message):
    with pytest.raises(tj.UserError, match=message):
        MODERN.replace(**change)


def test_leading_dense_layers_keep_the_program_flat_in_depth():
    def lines(depth):
        config = MODERN.replace(num_layers=depth, num_experts=(0,) * 3 + (4,) * (depth - 3))
        assert plan_of(config).runs == [Run(0, 1, 3), Run(3, 1, depth - 3)]
        params = jax.eval_shape(lambda: tj.init_params(jax.random.key(0), config))
        return len(jax.make_jaxpr(lambda p: tj.forward(p, TOKENS, config).logits)(params).pretty_print().split(" = "))

    assert lines(61) == lines(13)


def test_a_hybrid_decodes_a_padded_batch_as_the_reference_reads_it():
    config = HYBRID.replace(scan=True, num_experts=0)
    params, mask = random_params(config), np.array([[0, 0, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0, 0]], bool)
    new = tj.generate(params, TOKENS[:, :7], config, jax.random.key(0), max_new_tokens=4, mask=mask)
    for row in range(2):
        text = [*TOKENS[row, :7][mask[row]], *np.asarray(new.tokens[row])]
        close(new.logprobs[row], reference.log_probs(params, text, config)[-4:])


def test_packed_documents_reset_the_state():
    config = HYBRID.replace(scan=True, remat="full")
    params, row = random_params(config), TOKENS.reshape(1, -1)
    packed = tj.forward(params, row, config, segment_ids=np.arange(2).repeat(9)[None]).logits
    close(packed.reshape(2, 9, -1), in_numpy(params, config))
    with pytest.raises(tj.UserError, match="each document in one piece"):
        tj.forward(params, row, config, segment_ids=np.arange(18)[None] % 2)
    with pytest.raises(tj.UserError, match="takes no attention_mask"):
        tj.forward(params, TOKENS, config, attention_mask=np.ones((1, 9, 9), bool))


def test_a_sliding_layer_caches_its_window():
    config = MODERN.replace(window=(3, None), head_dim=(4, 6), positions=("rotary", "none"), norm_position="output")
    params = random_params(config)
    logits, cache = in_pieces(params, config)
    close(logits, in_numpy(params, config))
    assert [layer[0].shape for layer in cache.layers] == [(2, 2, 3, 4), (2, 2, 12, 6)]
    close(cache.truncate(9), cache)
    with pytest.raises(tj.UserError, match="rings=False"):
        cache.truncate(5)
    with pytest.raises(tj.UserError, match="cached for only 3"):
        tj.forward(params, TOKENS[:, :1], config.replace(window=(4, None)), cache=cache)


@pytest.mark.slow
def test_a_cache_without_rings_goes_back_and_hooks_see_keys_in_order():
    config = MODERN.replace(window=(3, None))
    params = random_params(config)
    (logits, ring), (_, whole) = in_pieces(params, config), in_pieces(params, config, rings=False)
    close(tj.forward(params, TOKENS[:, 5:6], config, cache=whole.truncate(5)).logits, logits[:, 5:6])
    close(
        *(tj.forward(params, TOKENS[:, :1], config, cache=c, capture="attn_weights").activations for c in (ring, whole))
    )


def test_blocks_and_linen_take_and_return_a_cache():
    config, x = HYBRID.layer(0).replace(num_layers=1), normal(2, 6, 16)
    layer = tj.layer_params(random_params(config), 0)
    first, cache = tj.block(layer, x[:, :3], config, cache=tj.init_cache(config, 2, 6))
    second, cache = tj.linen.Block(config).apply({"params": layer}, x[:, 3:], cache=cache)
    expected = [reference.block(reference.wide(layer), row, config, None, True) for row in x]
    close(jnp.concatenate([first, second], 1), np.stack(expected))
    with pytest.raises(tj.UserError, match="recurrent state cannot go back"):
        cache.truncate(3)


@pytest.mark.slow
def test_the_other_functions_take_a_cache():
    config, x = HYBRID.replace(num_experts=0, feed_forward_part=(None, DecayingSum())), normal(2, 6, 16)
    params, layer = random_params(config), config.layer(1).replace(num_layers=1)
    weights = tj.layer_params(params, 1)
    for function, own, c in (
        (tj.apply_blocks, params, config),
        (tj.multi_head_attention, weights["attn"], layer),
        (tj.feed_forward, weights["mlp"], layer),
    ):
        first, cache = function(own, x[:, :3], c, cache=tj.init_cache(c, 2, 6))
        close(jnp.concatenate([first, function(own, x[:, 3:], c, cache=cache)[0]], 1), function(own, x, c))


def test_check_part_names_each_fault():
    tj.check_part(DecayingSum())
    backwards = tj.Part("backwards", lambda config: {}, lambda p, x, c, call: x[:, ::-1])
    with pytest.raises(tj.UserError, match="(?s)not causal.*ignore padding.*packed document.*KV cache"):
        tj.check_part(backwards, field="feed_forward_part")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["padding", "packed", "cache"])
def test_check_part_finds_one_fault_alone(fault):
    with pytest.raises(tj.UserError, match=fault) as caught:
        tj.check_part(DecayingSum(fault=fault))
    assert "not causal" not in str(caught.value) and ("packed" in str(caught.value)) == (fault == "packed")


def latent(params, x, config, call):
    q = call.rotate(ops.heads(params, "q", x, config), 2, interleaved=True)
    k = call.rotate((x @ params["latent"] + params["table"][call.tokens])[:, :, None], 2, interleaved=True)
    mixed = call.attend(q, k, 3, params["sinks"], scale=0.7, rotate=False)
    return mixed.reshape(*x.shape[:2], -1) @ params["out"]


def latent_weights(config):
    shapes = {"latent": (16, 4), "table": (config.vocab_size, 4), "sinks": (4,), "out": (12, 16)}
    return {"q": tj.ATTENTION.weights(config)["q"]} | {name: tj.Weight(shape) for name, shape in shapes.items()}


def test_a_latent_is_cached_once_with_sinks_partial_rope_and_tokens(monkeypatch):
    config = MODERN.replace(num_layers=1, qk_norm=False, attention_part=tj.Part("latent", latent_weights, latent))
    params, rows = random_params(config), iter(TOKENS)

    def by_hand(p, x, c):
        def turn(heads):
            return np.hstack([reference.rotate(heads[:, :2], c), heads[:, 2:]])

        k, outputs = turn(x @ p["latent"] + p["table"][next(rows)]), []
        for q, sink in zip(np.split(reference.dense(p["q"], x), 4, 1), p["sinks"], strict=True):
            powers = np.tril(np.exp(0.7 * turn(q) @ k.T))
            outputs.append(powers / (powers.sum(1, keepdims=True) + np.exp(sink)) @ k[:, :3])
        return np.hstack(outputs) @ p["out"]

    monkeypatch.setattr(reference, "attention", by_hand)
    logits, cache = in_pieces(params, config, cuts=(8,))
    close(logits, in_numpy(params, config))
    assert [x.shape for x in cache.layers[0]] == [(2, 1, 12, 4)]


def test_interleaved_rope_pairs_neighbours():
    def turned(params, x, config, call):
        return call.rotate(x[:, :, None], 6, interleaved=True)[:, :, 0]

    config, x = MODERN.replace(feed_forward_part=tj.Part("turned", lambda config: {}, turned)), normal(1, 5, 16)
    expected, order = x[0].astype(float), [0, 2, 4, 1, 3, 5]
    expected[:, order] = reference.rotate(expected[:, order], config)
    close(tj.feed_forward({}, x, config)[0], expected)


def lends(params, x, config, call):
    q, k, v = (ops.heads(params, name, x, config) for name in "qkv")
    return ops.linear(params["out"], call.attend(q, k, v, publish="kv").reshape(x.shape))


def borrows(params, x, config, call):
    return ops.linear(params["out"], call.attend_to(ops.heads(params, "q", x, config), "kv").reshape(x.shape))


def query_weights(config):
    return {name: entry for name, entry in tj.ATTENTION.weights(config).items() if name[0] not in "kv"}


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_layers_share_an_earlier_layers_keys_and_values(scan, monkeypatch):
    pair = tj.Part("lends", tj.ATTENTION.weights, lends), tj.Part("borrows", query_weights, borrows)
    config = MODERN.replace(num_layers=5, attention_part=(*pair, *pair, pair[1]), window=3, scan=scan, remat="full")
    params, attention, dense, lent = random_params(config), reference.attention, reference.dense, {}

    def shared(p, x, c):
        if "k" in p:
            lent.update({name: {"made": dense(p[name], x)} for name in "kv"}, k_norm=p["k_norm"])
        return attention(p | lent, x, c)

    monkeypatch.setattr(reference, "dense", lambda p, x: p["made"] if "made" in p else dense(p, x))
    monkeypatch.setattr(reference, "attention", shared)
    expected, (logits, cache) = in_numpy(params, config), in_pieces(params, config)
    close(logits, expected)
    close(tj.forward(params, TOKENS, config).logits, expected)
    assert [len(layer) for layer in cache.layers] == [2, 0, 2, 0, 0]
    tj.check_part(pair, MODERN)
    with pytest.raises(tj.UserError, match="no earlier layer"):
        tj.init_cache(config.replace(attention_part=pair[::-1]), 1, 4)


def whole_block(params, x, config, call):
    return 0.5 * (x + tj.FEED_FORWARD.apply(params, x + call.embeddings, config, call))


def test_a_part_that_owns_the_residual_stream_reads_the_embeddings():
    part = tj.Part("whole", tj.FEED_FORWARD.weights, whole_block, owns_residual=True)
    config, x = MODERN.replace(num_layers=1, final_norm=False, feed_forward_part=part), normal(1, 4, 16)
    params = random_params(config)
    layer = reference.wide(tj.layer_params(params, 0))
    assert "mlp_norm" not in layer
    mid = x[0] + reference.attention(layer["attn"], reference.norm(layer["attn_norm"], x[0], config), config)
    close(tj.apply_blocks(params, x, config)[0], 0.5 * (mid + reference.feed_forward(layer["mlp"], mid + x[0], config)))


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [None, dict(expert=2, tensor=2)])
def test_experts_with_a_parts_own_routing_biases_and_activation(mesh, monkeypatch):
    def weights(config):
        spec = tj.EXPERTS.weights(config)
        for name, weight in dict(spec["experts"]).items():
            spec["experts"][f"{name}_bias"] = tj.Weight(weight.shape[::2], weight.axes[::2])
        return spec

    def routed(params, x, config, call):
        gates, chosen = ops.top_k(ops.matmul(x, params["router"]) - 5, 2)
        return ops.run_experts(params["experts"], x, chosen, gates, config, call, lambda up, gate: jnp.tanh(gate) * up)

    def by_hand(p, x, c):
        y, scores = np.zeros_like(x), x @ p["router"] - 5
        for (t, _), e in np.ndenumerate(np.argsort(-scores)[:, :2]):
            own = {
                n: {"kernel": p["experts"][n][e], "bias": p["experts"][f"{n}_bias"][e]} for n in ("up", "gate", "down")
            }
            units = np.tanh(reference.dense(own["gate"], x[t])) * reference.dense(own["up"], x[t])
            y[t] += scores[t, e] * reference.dense(own["down"], units)
        return y

    monkeypatch.setattr(reference, "experts", by_hand)
    config = MODERN.replace(num_layers=1, num_experts=4, feed_forward_part=tj.Part("routed", weights, routed))
    params = random_params(config)
    placed = jax.device_put(params, mesh and tj.param_shardings(config, tj.make_mesh(**mesh)))
    close(tj.forward(placed, TOKENS, config).logits, in_numpy(params, config))


@pytest.mark.slow
def test_a_scan_gives_the_loops_gradients_and_captures_on_a_mesh_too():
    def run(params, scan):
        capture = {"resid": None, "router": [4, 1], "attn_weights": 3}
        out = tj.forward(params, TOKENS, HYBRID.replace(scan=scan, remat="full"), capture=capture)
        return (out.logits**2).mean() + out.losses["balance"], out.activations

    params, gradient = random_params(HYBRID), jax.jit(jax.grad(run, has_aux=True), static_argnums=1)
    placed = jax.device_put(params, tj.param_shardings(HYBRID, tj.make_mesh(2, 2, 2)))
    close(gradient(placed, True), gradient(params, False))
    with pytest.raises(tj.UserError, match="layer 0 has no such site"):
        tj.forward(params, TOKENS, HYBRID, capture="router")


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_an_edit_of_a_layer_that_lacks_the_site_is_refused(scan):
    def logits(layers):
        return tj.forward(params, TOKENS, config, edits=[tj.Edit.zero("head_out", layers=layers)]).logits

    params, config = random_params(HYBRID), HYBRID.replace(scan=scan)
    with pytest.raises(tj.UserError, match=r"These layers have it: \[1, 3\]"):
        logits([3, 2])
    with pytest.raises(tj.UserError, match="names a layer that lacks it"):
        hybrid_model(scan=scan).generate([[1, 2]], max_new_tokens=2, edits=[tj.Edit.zero("head_out", layers=2)])
    assert np.isfinite(logits(3)).all() and np.isnan(jax.jit(logits)(2)).all()


def hybrid_model(**changes):
    config = HYBRID.replace(**{"vocab_size": 257, "max_len": 64, "num_layers": 3} | changes)
    return tj.Model(random_params(config), config, byte_tokenizer(masked=False))


@pytest.mark.slow
def test_beams_carry_their_own_states():
    model = hybrid_model(num_experts=0)
    params, prompts, expected = jax.device_get(model.params), ["abc", "hello"], []
    for prompt in prompts:
        beams = [(0.0, list(prompt.encode()))]
        for _ in range(4):
            rows = [
                np.log(reference.softmax(reference.logits(params, np.array(t), model.config)[-1])) for _, t in beams
            ]
            longer = [(s + row[n], [*t, n]) for (s, t), row in zip(beams, rows, strict=True) for n in range(256)]
            beams = sorted(longer, reverse=True)[:3]
        expected.append(beams[0][1][-4:])
    replies = model.generate(prompts, max_new_tokens=4, beams=3)
    assert [reply.tokens for reply in replies] == expected
    close(model.params, params, 0)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [HYBRID.attention_part, None], ids=["state", "ring"])
def test_a_kept_cache_goes_on_or_is_read_again(parts):
    model, kept = hybrid_model(num_experts=0, attention_part=parts, window=(3, 3, 40)), KeptCache()
    config, text = model.config, list(range(40))
    params = model.decoder().params
    for prompt, size in ((text[:6], 32), (text, 64), ([*text[:5], 99, 99], 64)):
        past = kept.read(params, [prompt], size, (), config, None)
        logits = tj.unembed(model.params, past.hidden, config)
        close(logits[0], reference.logits(model.params, np.array(prompt), config)[-1])


def test_built_in_parts_are_recorded_and_named_without_a_file(built_in, tmp_path):
    config = HYBRID.replace(attention_part=(DecayingSum(0.25), None, tj.ATTENTION))
    assert from_record(json.loads(json.dumps(to_record(config)))) == config
    recipe = read_recipe("tiny", {"model.attention_part": "decaying_sum(decay=0.25, fault=''),none,attention"})
    (tmp_path / "copy.toml").write_text(to_toml(recipe))
    assert recipe.model.attention_part == read_recipe(tmp_path / "copy.toml").model.attention_part
    assert recipe.model.attention_part == config.attention_part
    for typed, message in [("decaying_sum(decay=2)", "between 0 and 1"), ("decaying_sum(decay=exit())", "Write a")]:
        with pytest.raises(tj.UserError, match=message):
            read_recipe("tiny", {"model.attention_part": typed})
    namesake = tj.Part("experts", tj.FEED_FORWARD.weights, whole_block)
    with pytest.raises(tj.UserError, match="is code and is not stored"):
        from_record(to_record(MODERN.replace(feed_forward_part=namesake)))


@pytest.mark.slow
def test_a_hybrid_is_saved_rounded_and_adapted(built_in, tmp_path):
    model = hybrid_model()
    model.save(tmp_path / "model")
    assert json.loads((tmp_path / "model/transformer.json").read_text())["format_version"] == 5
    loaded, config = tj.load(tmp_path / "model"), model.config
    assert loaded.config == config
    close(loaded.params, model.params, 0)

    rounded = tj.load(tmp_path / "model", quantize="int8").params
    assert isinstance(rounded["blocks"]["layers_2"]["attn"]["mix"]["kernel"], Int8)
    adapters = jax.tree.map(lambda x: x + 0.1, init_from_spec(jax.random.key(0), lora.lora_spec(config, 2), config))
    assert "blocks/layers_2/attn/mix/lora/a" in flatten(adapters)
    attached = lora.attach(rounded, adapters, 0.5)
    close(tj.forward(attached, TOKENS, config).logits, in_numpy(as_arrays(attached), config), 5e-3)


@pytest.mark.slow
def test_a_hybrid_trains_and_resumes_from_flags(built_in, cli, corpus, tmp_path):
    shape = ["--model.num-layers", 3, "--model.d-model", 16, "--model.max-len", 16, "--model.num-experts", "0,2,2"]
    flags = [*shape, "--model.attention-part", "decaying_sum(decay=0.25),attention", "--batch-size", 8]
    cli("train", "tiny", "--data", corpus, "--out", tmp_path / "run", "--steps", 2, *flags)
    assert "Resuming from step 2" in cli("train", tmp_path / "run", "--steps", 3).err
    assert tj.load(tmp_path / "run").config.attention_part == (DecayingSum(0.25), tj.ATTENTION)
    changed = cli("train", tmp_path / "run", "--model.attention-part", "decaying_sum,attention", status=2)
    assert "attention_part[0].decay: was 0.25" in changed.err


def test_a_family_maps_each_layers_own_tensors(tmp_path):
    def layer_tensors(layer):
        sizes = [layer.num_heads * layer.head_size, *[layer.kv_heads * layer.head_size] * 2]
        fused = [(f"blocks/attn/{n}/kernel", tables.fused_unevenly(i, sizes)) for i, n in enumerate("qkv")]
        return {path: ("layers.{}.qkv", layout) for path, layout in fused}

    own = {
        "blocks/attn/mix/kernel": ("layers.{}.mix", tables.SAME),
        "blocks/mlp/router": ("layers.{}.router", tables.SAME),
        "blocks/mlp/experts/gate": ("layers.{}.gate_up", tables.interleaved(0, 2)),
        "blocks/mlp/experts/up": ("layers.{}.gate_up", tables.interleaved(1, 2)),
        "blocks/mlp/experts/down": ("layers.{}.experts.{}.down", tables.SAME),
    }
    family = dataclasses.replace(LLAMA, tensors=LLAMA.tensors | own, layer_tensors=layer_tensors)
    params = jax.device_get(random_params(HYBRID))
    (tmp_path / "config.json").write_text("{}")
    write_weights(tmp_path, params, family, HYBRID, {})
    stored, third = Tensors(tmp_path, family, {}), reference.layer_weights(params["blocks"], 3)
    close(stored.read("layers.3.qkv")[16:24], third["attn"]["k"]["kernel"].T, 0)
    close(stored.read("layers.3.gate_up")[..., 1::2], third["mlp"]["experts"]["up"], 0)
    close(stored.read("layers.3.experts.2.down"), third["mlp"]["experts"]["down"][2], 0)
    stored.check(HYBRID)
    close(stored.load(HYBRID, "float32", None), params, 0)
    rounded = stored.load(HYBRID, "float32", None, int8=True)["blocks"]["layers_1_3"]["mlp"]["experts"]["up"]
    close(rounded.as_array(), params["blocks"]["layers_1_3"]["mlp"]["experts"]["up"], 1e-2)
