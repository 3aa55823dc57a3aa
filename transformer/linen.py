"""Flax linen modules over the pure functions, with the same parameter trees.

Keyword arguments go to the function that a module wraps. With `deterministic=False`, dropout draws from
the "dropout" RNG. Auxiliary losses, such as the one that balances experts, are sown in the "losses" collection.
With `cache=`, a module returns its vectors and the longer cache.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray

from transformer.config import Config, has_dropout
from transformer.functional.forward import Output, apply_blocks, encode, forward
from transformer.functional.one_layer import Result, block, feed_forward, multi_head_attention, sublayer_spec
from transformer.parts import Params, Spec, Weight
from transformer.weights.init import init_from_spec
from transformer.weights.spec import block_spec, model_spec, stack_spec

__all__ = ["Block", "FeedForward", "MultiHeadAttention", "Stack", "Transformer"]


def _initial(key: PRNGKeyArray, entry: Spec | Weight, config: Config) -> Any:
    if isinstance(entry, Weight):
        return init_from_spec(key, {"weight": entry}, config)["weight"]
    return init_from_spec(key, entry, config)


class _Module(nn.Module):
    config: Config

    def _params(self, spec: Spec) -> Params:
        """All that the module was handed, so that its function can refuse a stray weight. The rest is made."""
        params = dict(nn.meta.unbox(self.variables.get("params", {})))
        for name, entry in spec.items():
            if name not in params:
                params[name] = self.param(name, _initial, entry, self.config)
        return params

    def _sow(self, losses: Params) -> None:
        if not self.is_initializing():  # `init` gives only weights
            for name, value in losses.items():
                self.sow("losses", name, value)

    def _apply(self, function: Callable[..., Any], spec: Spec, x: Array, deterministic: bool, **inputs: Any) -> Result:
        params, key = self._params(spec), self._key(deterministic)
        *results, losses = function(params, x, self.config, dropout_key=key, return_losses=True, **inputs)
        self._sow(losses)
        return results[0] if len(results) == 1 else tuple(results)

    def _key(self, deterministic: bool) -> PRNGKeyArray | None:
        drops = has_dropout(self.config) or self.has_rng("dropout")
        return self.make_rng("dropout") if not deterministic and drops else None


class MultiHeadAttention(_Module):
    """One attention layer, as a linen module built from a `Config`.

    It maps [batch, length, d_model] vectors to vectors of the same shape. A call takes `deterministic=False` for
    dropout, and the keyword arguments of `tj.multi_head_attention`, such as `mask` and `cache`.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> module, x = tj.linen.MultiHeadAttention(tj.Config(d_model=32)), np.ones((2, 5, 32), np.float32)
        >>> module.apply(module.init(jax.random.key(0), x), x).shape
        (2, 5, 32)
    """

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], *, deterministic: bool = True, **inputs: Any) -> Result:
        spec = sublayer_spec(self.config, "attn", inputs.get("context") is not None)
        return self._apply(multi_head_attention, spec, x, deterministic, **inputs)


class FeedForward(_Module):
    """One feed-forward network or mixture of experts, as a linen module built from a `Config`.

    It maps [batch, length, d_model] vectors to vectors of the same shape. A call takes `deterministic=False` for
    dropout, and the keyword arguments of `tj.feed_forward`, such as `mask` and `cache`.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> module, x = tj.linen.FeedForward(tj.Config(d_model=32, num_layers=1)), np.ones((2, 5, 32), np.float32)
        >>> module.apply(module.init(jax.random.key(0), x), x).shape
        (2, 5, 32)
    """

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], *, deterministic: bool = True, **inputs: Any) -> Result:
        return self._apply(feed_forward, sublayer_spec(self.config, "mlp"), x, deterministic, **inputs)


class Block(_Module):
    """One residual block, as a linen module built from a `Config`.

    It maps [batch, length, d_model] vectors to vectors of the same shape. A call takes `deterministic=False` for
    dropout, and the keyword arguments of `tj.block`, such as `mask` and `cache`.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> module, x = tj.linen.Block(tj.Config(d_model=32, num_layers=1)), np.ones((2, 5, 32), np.float32)
        >>> module.apply(module.init(jax.random.key(0), x), x).shape
        (2, 5, 32)
    """

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], *, deterministic: bool = True, **inputs: Any) -> Result:
        return self._apply(block, block_spec(self.config), x, deterministic, **inputs)


class Stack(_Module):
    """All the blocks and the final norm, as a linen module built from a `Config`.

    It maps [batch, length, d_model] vectors to vectors of the same shape. A call takes `deterministic=False` for
    dropout, and the keyword arguments of `tj.apply_blocks`, such as `mask` and `cache`.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> module, x = tj.linen.Stack(tj.Config(d_model=32, num_layers=1)), np.ones((2, 5, 32), np.float32)
        >>> module.apply(module.init(jax.random.key(0), x), x).shape
        (2, 5, 32)
    """

    @nn.compact
    def __call__(self, x: Float[Array, "B T D"], *, deterministic: bool = True, **inputs: Any) -> Result:
        return self._apply(apply_blocks, stack_spec(self.config), x, deterministic, **inputs)


class Transformer(_Module):
    """The whole model, as a linen module built from a `Config`. Its "params" are those of `tj.init_params`.

    It maps [batch, length] token ids to an `Output`. A call takes `deterministic=False` for dropout, and the keyword
    arguments of `tj.forward`, such as `mask` and `cache`.

    Example:
        >>> import jax, numpy as np, transformer as tj
        >>> module, tokens = tj.linen.Transformer(tj.Config(vocab_size=100, num_layers=1)), np.array([[5, 6, 7]])
        >>> module.apply(module.init(jax.random.key(0), tokens), tokens).logits.shape
        (1, 3, 100)
    """

    @nn.compact
    def __call__(self, tokens: Int[Array, "B T"] | None = None, *, deterministic: bool = True, **inputs: Any) -> Output:
        params = self._params(model_spec(self.config))
        out = forward(params, tokens, self.config, dropout_key=self._key(deterministic), **inputs)
        self._sow(out.losses)
        return out

    def encode(self, source: Array, *, deterministic: bool = True, **inputs: Any) -> Float[Array, "B S D"]:
        """Run only an encoder-decoder model's encoder, from [batch, length] ids to [batch, length, d_model]."""
        params = nn.meta.unbox(self.variables["params"])
        return encode(params, source, self.config, dropout_key=self._key(deterministic), **inputs)
