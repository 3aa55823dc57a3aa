"""Flax NNX modules over the pure functions, with the same weight trees.

Keyword arguments go to the function that a module wraps. With `cache=`, a module returns its vectors and the longer
cache. Auxiliary losses are in `Output.losses`, or come last with `return_losses=True`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray

from transformer.config import Config, has_dropout
from transformer.errors import UserError
from transformer.functional.forward import Output, apply_blocks, encode, forward
from transformer.functional.one_layer import Result, block, feed_forward, multi_head_attention, sublayer_spec
from transformer.parts import Params, Spec
from transformer.sharding import UserRules, spec_shardings
from transformer.weights.checks import check_params
from transformer.weights.init import init_from_spec
from transformer.weights.spec import block_spec, model_spec, stack_spec

__all__ = ["Block", "FeedForward", "MultiHeadAttention", "Stack", "Transformer"]


class _Module(nnx.Module):
    """It holds `params`, or new weights from `rngs`, sharded over any `mesh`. Each top-level entry is an attribute.

    With `rngs`, dropout runs until `eval()` is called, as in `nnx.Dropout`. Without them it is off.
    """

    spec_of: Callable[..., Spec]  # of a Config

    def __init__(
        self,
        config: Config,
        *,
        rngs: nnx.Rngs | None = None,
        params: Params | None = None,
        mesh: Mesh | None = None,
        rules: UserRules | None = None,
    ) -> None:
        spec = type(self).spec_of(config)
        shardings = None if mesh is None else spec_shardings(spec, mesh, rules)
        if params is not None:
            check_params(params, spec)
            if mesh is not None:
                params = params | jax.device_put({name: params[name] for name in spec}, shardings)
        elif rngs is not None:
            init = functools.partial(init_from_spec, spec=spec, config=config)
            params = jax.jit(init, out_shardings=shardings)(rngs.params())
        else:
            raise UserError("Pass rngs=nnx.Rngs(0) for new weights, or params= for those that you have.")

        self.config, self.names, self.deterministic = config, tuple(params), rngs is None
        drops = rngs is not None and ("dropout" in rngs or has_dropout(config))  # a part may have dropout of its own
        self.rngs = nnx.data(rngs["dropout"].fork() if rngs is not None and drops else None)
        for name, entry in params.items():
            if hasattr(type(self), name) or name in vars(self):
                raise UserError(f"An NNX module has its own attribute {name!r}. Give that weight another name.")
            setattr(self, name, nnx.data(jax.tree.map(nnx.Param, entry)))

    @property
    def params(self) -> Params:
        """The weights as plain arrays, for the pure functions or a `Model`."""
        held = {name: getattr(self, name) for name in self.names}
        return jax.tree.map(lambda weight: weight[...], held, is_leaf=lambda node: isinstance(node, nnx.Param))

    def set_view(self, deterministic: bool | None = None) -> None:
        """What `nnx.view` calls."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _run(
        self,
        function: Callable[..., Any],
        x: Array | None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        **inputs: Any,
    ) -> Any:
        drops = not (self.deterministic if deterministic is None else deterministic)
        return function(self.params, x, self.config, dropout_key=self._key(rngs) if drops else None, **inputs)

    def _key(self, rngs: nnx.Rngs | None) -> PRNGKeyArray | None:
        stream = self.rngs if rngs is None else rngs["dropout"]
        if stream is None and has_dropout(self.config):
            raise UserError("Dropout needs random numbers. Pass rngs=nnx.Rngs(0) to the module or to this call.")
        return None if stream is None else stream()


class MultiHeadAttention(_Module):
    """One attention layer, as an NNX module built from a `Config`.

    Give it `rngs=` for new weights or `params=` for existing ones, and `mesh=` to shard them. It maps
    [batch, length, d_model] vectors to vectors of the same shape. A call takes the keyword arguments of
    `tj.multi_head_attention`, such as `mask` and `cache`.

    Example:
        >>> import numpy as np, transformer as tj
        >>> from flax import nnx
        >>> module = tj.nnx.MultiHeadAttention(tj.Config(d_model=32, num_layers=1), rngs=nnx.Rngs(0))
        >>> module(np.ones((2, 5, 32), np.float32)).shape
        (2, 5, 32)
    """

    spec_of = functools.partial(sublayer_spec, name="attn")

    def __call__(self, x: Float[Array, "B T D"], **inputs: Any) -> Result:
        return self._run(multi_head_attention, x, **inputs)


class FeedForward(_Module):
    """One feed-forward network or mixture of experts, as an NNX module built from a `Config`.

    Give it `rngs=` for new weights or `params=` for existing ones, and `mesh=` to shard them. It maps
    [batch, length, d_model] vectors to vectors of the same shape. A call takes the keyword arguments of
    `tj.feed_forward`, such as `mask` and `cache`.

    Example:
        >>> import numpy as np, transformer as tj
        >>> from flax import nnx
        >>> module = tj.nnx.FeedForward(tj.Config(d_model=32, num_layers=1), rngs=nnx.Rngs(0))
        >>> module(np.ones((2, 5, 32), np.float32)).shape
        (2, 5, 32)
    """

    spec_of = functools.partial(sublayer_spec, name="mlp")

    def __call__(self, x: Float[Array, "B T D"], **inputs: Any) -> Result:
        return self._run(feed_forward, x, **inputs)


class Block(_Module):
    """One residual block, as an NNX module built from a `Config`.

    Give it `rngs=` for new weights or `params=` for existing ones, and `mesh=` to shard them. It maps
    [batch, length, d_model] vectors to vectors of the same shape. A call takes the keyword arguments of
    `tj.block`, such as `mask` and `cache`.

    Example:
        >>> import numpy as np, transformer as tj
        >>> from flax import nnx
        >>> module = tj.nnx.Block(tj.Config(d_model=32, num_layers=1), rngs=nnx.Rngs(0))
        >>> module(np.ones((2, 5, 32), np.float32)).shape
        (2, 5, 32)
    """

    spec_of = block_spec

    def __call__(self, x: Float[Array, "B T D"], **inputs: Any) -> Result:
        return self._run(block, x, **inputs)


class Stack(_Module):
    """All the blocks and the final norm, as an NNX module built from a `Config`.

    Give it `rngs=` for new weights or `params=` for existing ones, and `mesh=` to shard them. It maps
    [batch, length, d_model] vectors to vectors of the same shape. A call takes the keyword arguments of
    `tj.apply_blocks`, such as `mask` and `cache`.

    Example:
        >>> import numpy as np, transformer as tj
        >>> from flax import nnx
        >>> module = tj.nnx.Stack(tj.Config(d_model=32, num_layers=1), rngs=nnx.Rngs(0))
        >>> module(np.ones((2, 5, 32), np.float32)).shape
        (2, 5, 32)
    """

    spec_of = stack_spec

    def __call__(self, x: Float[Array, "B T D"], **inputs: Any) -> Result:
        return self._run(apply_blocks, x, **inputs)


class Transformer(_Module):
    """The whole model, as an NNX module built from a `Config`.

    Give it `rngs=` for new weights or `params=` for existing ones, and `mesh=` to shard them. It maps [batch, length]
    token ids to an `Output`. A call takes the keyword arguments of `tj.forward`, such as `mask` and `cache`. With
    `rngs`, dropout is on until you call `eval()`.

    Example:
        >>> import numpy as np, transformer as tj
        >>> from flax import nnx
        >>> module = tj.nnx.Transformer(tj.Config(vocab_size=100, num_layers=1), rngs=nnx.Rngs(0))
        >>> module(np.array([[5, 6, 7]])).logits.shape
        (1, 3, 100)
    """

    spec_of = model_spec

    def __call__(self, tokens: Int[Array, "B T"] | None = None, **inputs: Any) -> Output:
        return self._run(forward, tokens, **inputs)

    def encode(self, source: Array, **inputs: Any) -> Float[Array, "B S D"]:
        """Run only an encoder-decoder model's encoder, from [batch, length] ids to [batch, length, d_model]."""
        return self._run(encode, source, **inputs)
