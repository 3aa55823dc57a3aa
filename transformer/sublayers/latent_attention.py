"""Multi-head latent attention (DeepSeek-AI, 2024): every head's keys and values come from one narrow vector."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer import ops
from transformer.config import Config
from transformer.docstrings import lists_settings
from transformer.errors import UserError
from transformer.functional.call import Call
from transformer.parts import Params, PartWithSettings, Spec, Weight


@lists_settings
@dataclass(frozen=True)
class LatentAttention(PartWithSettings):
    """DeepSeek's multi-head latent attention (MLA), as an `attention_part`.

    A query or key is `head_dim` wide. Its last `rope_dim` columns turn with position, and the keys share those.

    The cache holds `kv_rank + rope_dim` numbers for a token. With a cache, attention runs on the latents themselves,
    so the sites "q", "k" and "head_out" are in their space, and there is no "v".

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=100, positions="rotary", attention_part=tj.LatentAttention(kv_rank=32))
        >>> params = tj.init_params(jax.random.key(0), config)
    """

    kv_rank: int = ops.setting(64, "width of the latent that keys and values come from", 1, 2**18)
    query_rank: int | None = ops.setting(None, "width of a latent for the queries; none: they have none", 1, 2**18)
    rope_dim: int | None = ops.setting(None, "columns of a head that RoPE turns; none: half of them", 2, 2**18)
    value_dim: int | None = ops.setting(None, "size of a head's values; none: head_dim", 1, 2**18)
    interleaved: bool = ops.setting(False, "RoPE pairs neighbouring columns")
    norm_eps: float = ops.setting(1e-6, "of the RMSNorm on each latent", 1e-30, 1)
    mscale: float = ops.setting(1.0, "yarn: how much it sharpens the scores of the rotary columns", 0, 1e3)
    mscale_all_dim: float = ops.setting(0.0, "yarn: and those of the other columns", 0, 1e3)

    name = "latent_attention"
    typed_weights = True

    def head_sizes(self, config: Config) -> tuple[int, int, int]:
        """The columns of a key that have no position, those that have one, and the columns of a value."""
        rotary = self.rope_dim or config.head_size // 4 * 2
        if rotary % 2 or not 0 < rotary < config.head_size:
            raise UserError(f"rope_dim must be even and less than the head size of {config.head_size}, got {rotary}.")
        return config.head_size - rotary, rotary, self.value_dim or config.head_size

    def explicit(self, config: Config) -> Self:
        """The same part, with the sizes that it takes from the Config spelled out."""
        _, rotary, value = self.head_sizes(config)
        return replace(self, rope_dim=rotary, value_dim=value)

    def weights(self, config: Config) -> Spec:
        if config.kv_heads != config.num_heads or config.qk_norm:
            raise UserError("LatentAttention takes neither num_kv_heads nor qk_norm: its latents do their work.")
        plain, rotary, value = self.head_sizes(config)
        d, heads = config.d_model, config.num_heads
        bias = config.bias if config.qkv_bias is None else config.qkv_bias
        spec = {
            "q": ops.linear_weights((d, heads * config.head_size), ("embed", "heads"), False),
            "kv_down": ops.linear_weights((d, self.kv_rank + rotary), ("embed", None), bias),
            "kv_norm": {"scale": Weight((self.kv_rank,), (None,), "ones")},
            "kv_up": ops.linear_weights((self.kv_rank, heads * (plain + value)), ("embed", "heads"), False),
            "out": ops.linear_weights((heads * value, d), ("heads", "embed"), config.bias),
        }
        if self.query_rank is not None:
            spec["q_down"] = ops.linear_weights((d, self.query_rank), ("embed", None), bias)
            spec["q_norm"] = {"scale": Weight((self.query_rank,), (None,), "ones")}
            spec["q"] = ops.linear_weights((self.query_rank, heads * config.head_size), ("embed", "heads"), False)
        return spec

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        plain, _, _ = self.head_sizes(config)
        q, q_rotary = jnp.split(self._queries(params, x, config), [plain], -1)
        source = x if call.context is None else call.context
        latent, k_rotary = jnp.split(ops.linear(params["kv_down"], source)[:, :, None], [self.kv_rank], -1)
        latent = call.tap("kv_latent", ops.rms_norm(params["kv_norm"], latent, self.norm_eps))
        q_rotary, k_rotary = self._rotate(q_rotary, config, call), self._rotate(k_rotary, config, call)
        scale = (config.attention_scale or config.head_size**-0.5) * _sharpening(config, self.mscale_all_dim) ** 2

        if call.has_cache:  # q·(latent W) is (q Wᵀ)·latent, so the cached tokens are never expanded
            up = ops.as_arrays(params["kv_up"]["kernel"]).astype(x.dtype).reshape(self.kv_rank, config.num_heads, -1)
            q = jnp.einsum("bthk,rhk->bthr", q, up[..., :plain])
            q, k = jnp.concatenate([q, q_rotary], -1), jnp.concatenate([latent, k_rotary], -1)
            mixed = call.attend(q, k, self.kv_rank, scale=scale, rotate=False)
            mixed = jnp.einsum("bthr,rhv->bthv", mixed, up[..., plain:])
        else:
            heads = ops.linear(params["kv_up"], latent[:, :, 0]).reshape(*source.shape[:2], config.num_heads, -1)
            k, v = jnp.split(heads, [plain], -1)
            q = jnp.concatenate([q, q_rotary], -1)
            k = jnp.concatenate([k, k_rotary.repeat(config.num_heads, 2)], -1)
            mixed = call.attend(q, k, v, scale=scale, rotate=False)
        return ops.linear(params["out"], mixed.reshape(*x.shape[:2], -1))

    def _queries(self, params: Params, x: Float[Array, "B T D"], config: Config) -> Float[Array, "B T H K"]:
        if self.query_rank is not None:
            x = ops.rms_norm(params["q_norm"], ops.linear(params["q_down"], x), self.norm_eps)
        return ops.heads(params, "q", x, config)

    def _rotate(self, x: Float[Array, "B T H R"], config: Config, call: Call) -> Float[Array, "B T H R"]:
        amplitude = _sharpening(config, self.mscale) / _sharpening(config, self.mscale_all_dim)
        frequencies = ops.Frequencies(ops.rope_frequencies(config, x.shape[-1]).radians, amplitude)
        return call.rotate(x, interleaved=self.interleaved, frequencies=frequencies)


def _sharpening(config: Config, strength: float) -> float:
    is_stretched = config.positions == "rotary" and config.rope_scaling == "yarn"
    return ops.yarn_amplitude(config.rope_factor, strength) if is_stretched else 1.0
