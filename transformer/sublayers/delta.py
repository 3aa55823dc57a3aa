"""Gated DeltaNet: a recurrent mixer whose memory has a fixed size, as in Qwen3-Next and Qwen3.5."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from transformer import ops
from transformer.config import Config
from transformer.docstrings import lists_settings
from transformer.errors import UserError
from transformer.functional.call import Call
from transformer.parts import Params, PartWithSettings, Spec, Weight
from transformer.sublayers.delta_rule import delta_rule

FORGET = -1e4  # a log decay that leaves exactly nothing


@lists_settings
@dataclass(frozen=True)
class GatedDeltaNet(PartWithSettings):
    """Gated DeltaNet, the recurrent linear-attention layer of Qwen3-Next and Qwen3.5, as an `attention_part`.

    Queries, keys and values pass through a short convolution, and then through the gated delta rule.

    Example:
        >>> import jax, transformer as tj
        >>> config = tj.Config(vocab_size=100, attention_part=(tj.GatedDeltaNet(),) * 3 + (tj.ATTENTION,))
        >>> params = tj.init_params(jax.random.key(0), config)
    """

    heads: int | None = ops.setting(None, "heads, each with a memory; none: num_heads", 1, 4096)
    key_heads: int | None = ops.setting(None, "query and key heads, which they share; none: heads", 1, 4096)
    key_size: int | None = ops.setting(None, "size of a query or a key; none: the Config's head size", 1, 2**18)
    value_size: int | None = ops.setting(None, "size of a value; none: key_size", 1, 2**18)
    conv_size: int = ops.setting(4, "tokens that the convolution sees", 1, 64)

    name = "delta"
    typed_weights = True

    def explicit(self, config: Config) -> Any:
        """The same part, with a number for each setting that follows another."""
        heads, key_size = self.heads or config.num_heads, self.key_size or config.head_size
        key_heads, value_size = self.key_heads or heads, self.value_size or key_size
        if heads % key_heads:
            raise UserError(f"delta's heads={heads} must be a multiple of key_heads={key_heads}.")
        return dataclasses.replace(self, heads=heads, key_heads=key_heads, key_size=key_size, value_size=value_size)

    def widths(self, config: Config) -> dict[str, int]:
        """The columns of all heads' queries, keys and values."""
        own = self.explicit(config)
        return {"q": own.key_heads * own.key_size, "k": own.key_heads * own.key_size, "v": own.heads * own.value_size}

    def weights(self, config: Config) -> Spec:
        if not config.causal:
            raise UserError("The part 'delta' reads from left to right, so it needs causal=True.")
        own, widths, d = self.explicit(config), self.widths(config), config.d_model
        outputs = widths | {"gate": widths["v"], "beta": own.heads, "step": own.heads}
        spec = {name: ops.linear_weights((d, width), ("embed", "heads"), False) for name, width in outputs.items()}
        return spec | {
            "conv": {name: Weight((self.conv_size, n), (None, "heads"), _init_conv) for name, n in widths.items()},
            "step_bias": Weight((own.heads,), ("heads",), _init_step_bias),
            "log_rate": Weight((own.heads,), ("heads",), _init_log_rate),
            "norm": {"scale": Weight((own.value_size,), (None,), "ones")},
            "out": ops.linear_weights((widths["v"], d), ("heads", "embed"), False),
        }

    def state(self, config: Config, batch: int) -> dict[str, Array]:
        """Each head's memory, and the convolution's last inputs."""
        own, widths = self.explicit(config), self.widths(config)
        recent = {name: jnp.zeros((batch, self.conv_size - 1, n), config.dtype) for name, n in widths.items()}
        return recent | {"memory": jnp.zeros((batch, own.heads, own.key_size, own.value_size), jnp.float32)}

    def apply(self, params: Params, x: Float[Array, "B T D"], config: Config, call: Call) -> Float[Array, "B T D"]:
        real, starts = call.real, call.starts if call.is_packed else None
        if real is None or x.shape[1] == 1:  # call.keep ignores a row that is all padding
            return self._mix(params, x, None, starts, config, call, call.tap)

        # Padding moves to the end, so that the convolution finds each token's neighbours beside it.
        order = jnp.argsort(~real, axis=1, stable=True)
        back = jnp.argsort(order, axis=1)

        def tap(site: str, moved: Array) -> Array:
            """Hooks find each token in its own place. Without one, both gathers are compiled away."""
            in_place = _take(moved, back)
            edited = call.tap(site, in_place)
            return moved if edited is in_place else _take(edited, order)

        x = _take(jnp.where(real[..., None], x, 0), order)
        starts = None if starts is None else _take(starts, order)
        return _take(self._mix(params, x, _take(real, order), starts, config, call, tap), back)

    def _mix(
        self,
        params: Params,
        x: Float[Array, "B T D"],
        real: Bool[Array, "B T"] | None,
        starts: Bool[Array, "B T"] | None,
        config: Config,
        call: Call,
        tap: Callable[[str, Array], Array],
    ) -> Float[Array, "B T D"]:
        """For rows whose padding comes last."""
        own, state, convolved = self.explicit(config), {}, {}
        for name in ("q", "k", "v"):
            inputs = jnp.concatenate([call.state[name], ops.linear(params[name], x)], 1)
            convolved[name] = jax.nn.silu(_convolve(params["conv"][name], inputs, starts))
            state[name] = _last_real(inputs, real, self.conv_size - 1)
        q, k = (_unit_length(convolved[name].reshape(*x.shape[:2], own.key_heads, -1)) for name in ("q", "k"))
        q, k = (jnp.repeat(shared, own.heads // own.key_heads, 2) for shared in (q * own.key_size**-0.5, k))
        v = convolved["v"].reshape(*x.shape[:2], own.heads, -1)
        q, k, v = tap("delta_q", q), tap("delta_k", k), tap("delta_v", v)

        beta, log_decay = _gates(params, x)
        beta, log_decay = tap("delta_beta", beta), tap("delta_log_decay", log_decay)
        if starts is not None:
            log_decay = jnp.where(starts[..., None], FORGET, log_decay)
        if real is not None:
            beta, log_decay = (jnp.where(real[..., None], each, 0) for each in (beta, log_decay))
        state["memory"], read = delta_rule(call.state["memory"], q, k, v, beta, log_decay)
        call.keep(state)

        read = ops.rms_norm(params["norm"], tap("delta_out", read), config.norm_eps).reshape(*x.shape[:2], -1)
        gate = jax.nn.silu(ops.linear(params["gate"], x).astype(jnp.float32))
        return ops.linear(params["out"], (read * gate).astype(x.dtype))


def _gates(params: Params, x: Float[Array, "B T D"]) -> tuple[Float[Array, "B T H"], Float[Array, "B T H"]]:
    """How strongly each token writes, and the log of the share of the memory that it keeps."""
    beta, step = (ops.linear(params[name], x).astype(jnp.float32) for name in ("beta", "step"))
    step_bias, log_rate = (params[name].astype(jnp.float32)[None, None] for name in ("step_bias", "log_rate"))
    return jax.nn.sigmoid(beta), -jnp.exp(log_rate) * jax.nn.softplus(step + step_bias)


def _convolve(
    taps: Float[Array, "W N"], inputs: Float[Array, "B S N"], starts: Bool[Array, "B T"] | None
) -> Float[Array, "B T N"]:
    """Each column's weighted sum over the last W tokens of the same document."""
    earlier = len(taps) - 1
    length = inputs.shape[1] - earlier
    terms = [tap[None, None] * inputs[:, i : i + length] for i, tap in enumerate(taps.astype(jnp.float32))]
    if starts is not None:
        document = jnp.pad(jnp.cumsum(starts, 1), ((0, 0), (earlier, 0)))[..., None]
        terms = [jnp.where(document[:, i : i + length] == document[:, earlier:], x, 0) for i, x in enumerate(terms)]
    return sum(terms[1:], terms[0])


def _last_real(inputs: Float[Array, "B S N"], real: Bool[Array, "B T"] | None, count: int) -> Array:
    if real is None:
        return inputs[:, inputs.shape[1] - count :]
    return _take(inputs, real.sum(1, keepdims=True) + jnp.arange(count)[None])


def _take(x: Array, places: Int[Array, "B S"]) -> Array:
    """Each row's tokens at its own places."""
    return jax.vmap(lambda row, own: row[own])(x, places)


def _unit_length(x: Float[Array, "B T H K"]) -> Float[Array, "B T H K"]:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _init_conv(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, -1, 1) * shape[0] ** -0.5


def _init_step_bias(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """Steps from 0.001 to 0.1, as in Mamba-2. With the rates, heads start by remembering 1 to 1,000 tokens."""
    step = jnp.exp(jax.random.uniform(key, shape, jnp.float32, math.log(1e-3), math.log(0.1)))
    return jnp.log(jnp.expm1(step))


def _init_log_rate(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, jnp.float32, 1, 16))
