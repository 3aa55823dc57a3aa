"""What lets an accelerator's code run on CPU devices: a chip that claims to be one, and cuDNN's two kernels.

The kernels follow cuDNN's contract to the letter. They find documents by offsets counted in elements, take the
backward pass from the saved statistics, and leave NaN wherever cuDNN leaves memory unwritten.
"""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as lib
from jax.interpreters import mlir

from train import trainer
from transformer import devices
from transformer.devices import Chip
from transformer.kernels import choice, splash

H100, A100, TPU = Chip("gpu", "9.0"), Chip("gpu", "8.0"), Chip("tpu")


@contextlib.contextmanager
def pretending(chip, cudnn=91900):
    """Fused kernels also take float32 here, so that their answers can be held to rounding."""
    obstacle = choice._obstacle
    with pytest.MonkeyPatch.context() as patch:
        for module in (devices, trainer):
            patch.setattr(module, "chip_of_device", lambda device: chip)
        patch.setattr(lib, "check_cudnn_version", lambda: cudnn)
        patch.setattr(splash, "chip_of", lambda x: Chip("cpu"))  # which interprets it
        patch.setattr(choice, "_obstacle", lambda name, c, needs: obstacle(name, c.replace(dtype="bfloat16"), needs))
        jax.clear_caches()
        yield
    jax.clear_caches()


def _places(x, lengths, offsets):
    """For each token of the flattened batch: its slot, its place there, and whether the kernel visits it."""
    batch, length, heads, size = x.shape
    starts = offsets.reshape(-1)[: lengths.size] // (heads * size) if offsets.size else jnp.arange(batch) * length
    lengths = lengths.reshape(-1) if lengths.size else jnp.full(batch, length)
    token = jnp.arange(batch * length)[:, None]
    inside = (token >= starts[None]) & (token < (starts + lengths)[None])
    slot = inside.argmax(1)
    return slot, token[:, 0] - starts[slot], inside.any(1)


def _flat(x, visited, heads):
    x = x.reshape(-1, *x.shape[2:]).astype(jnp.float32)
    return jnp.where(visited[:, None, None], x, 0).repeat(heads // x.shape[1], 1)


def _written(flat, visited, like):
    return jnp.where(visited[:, None, None], flat, jnp.nan).reshape(like.shape).astype(like.dtype)


def _scores(q, k, v, bias, q_lengths, k_lengths, q_offsets, k_offsets, settings):
    kind, window, heads = settings["mask_type"], settings["sliding_window_length"], q.shape[2]
    assert settings["layout"] == lib.AttentionLayout.BTNH.value and settings["dropout_rate"] == 0
    assert lib.has_padding(kind) == bool(q_lengths.size) and settings["variadic_args"][0] == bool(bias.size)
    q_slot, q_place, q_visited = queries = _places(q, q_lengths, q_offsets)
    k_slot, k_place, k_visited = _places(k, k_lengths, k_offsets)
    visible = (q_slot[:, None] == k_slot[None]) & q_visited[:, None] & k_visited[None]
    distance = q_place[:, None] - k_place[None]
    if kind in (lib.MaskType.CAUSAL, lib.MaskType.PADDING_CAUSAL):
        visible &= distance >= 0
    if window is not None:
        visible &= distance < window
    flat = _flat(q, q_visited, heads), _flat(k, k_visited, heads), _flat(v, k_visited, heads)
    scores = jnp.einsum("nhk,mhk->hnm", *flat[:2]) * settings["scale"]
    if bias.size:
        scores += bias[:, 0].reshape(len(q_slot), -1)[:, k_place].astype(jnp.float32)[None]
    return jnp.where(visible[None], scores, -jnp.inf), flat, queries, k_visited


def _forward(q, k, v, *rest, is_training, **settings):
    scores, (_, _, values), (slot, place, visited), _ = _scores(q, k, v, *rest[:5], settings)
    sums = jax.nn.logsumexp(scores, -1)
    out = _written(jnp.einsum("hnm,mhk->nhk", jnp.exp(scores - sums[..., None]), values), visited, q)
    slots = len(q) * lib.get_max_seg_per_batch(rest[3])
    statistics = jnp.full((slots, q.shape[2], q.shape[1]), jnp.nan)
    statistics = statistics.at[jnp.where(visited, slot, slots), :, place].set(sums.T, mode="drop")
    if lib.check_cudnn_version() < 92500:  # an empty sequence is not supported
        out = jnp.where((rest[1] == 0).any(), jnp.nan, out)
    return [out, statistics] if is_training else [out]


def _backward(q, k, v, *rest, **settings):
    scores, (queries, keys, values), (slot, place, visited), k_visited = _scores(q, k, v, *rest[:5], settings)
    statistics, out, grad = rest[-3], _flat(rest[-2], visited, q.shape[2]), _flat(rest[-1], visited, q.shape[2])
    weights = jnp.exp(scores - jnp.where(visited[:, None], statistics[slot, :, place], 0).T[..., None])
    by_score = weights * (jnp.einsum("nhk,mhk->hnm", grad, values) - (grad * out).sum(-1).T[..., None])

    def by_group(x):
        return _written(x.reshape(len(x), k.shape[2], -1, x.shape[-1]).sum(2), k_visited, k)

    grads = [
        _written(jnp.einsum("hnm,mhk->nhk", by_score, keys) * settings["scale"], visited, q),
        by_group(jnp.einsum("hnm,nhk->mhk", by_score, queries) * settings["scale"]),
        by_group(jnp.einsum("hnm,nhk->mhk", weights, grad)),
    ]
    return [*grads, jnp.zeros_like(rest[0])] if settings["variadic_args"][1] else grads


for primitive, kernel in ((lib._dot_product_attention_fwd_p, _forward), (lib._dot_product_attention_bwd_p, _backward)):
    mlir.register_lowering(primitive, mlir.lower_fun(kernel, multiple_results=True), platform="cpu")
