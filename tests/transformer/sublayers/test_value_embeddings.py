import jax
import numpy as np
import pytest
from helpers import close, random_params, random_tokens

import transformer as tj

CONFIG = tj.Config(vocab_size=11, max_len=16, d_model=12, num_layers=1, num_heads=3, num_kv_heads=1, bias=False)
CONFIG = CONFIG.replace(attention_part=tj.ValueEmbeddings())


def test_the_values_get_their_tokens_rows_through_the_gate():
    params, tokens = random_params(CONFIG), random_tokens((2, 5), 11)
    captured = tj.forward(params, tokens, CONFIG, capture=["embed", "v"]).activations
    layer = jax.tree.map(lambda x: np.asarray(x)[0], params["blocks"])
    x, norm, weights = np.asarray(captured["embed"]), layer["attn_norm"], layer["attn"]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + CONFIG.norm_eps) * norm["scale"]
    expected = x @ weights["v"]["kernel"] + 2 / (1 + np.exp(-x @ weights["gate"])) * weights["table"][tokens]
    close(np.asarray(captured["v"]).reshape(expected.shape), expected)


@pytest.mark.slow
def test_it_is_causal_and_decodes_as_it_trains():
    tj.check_part(tj.ValueEmbeddings())
