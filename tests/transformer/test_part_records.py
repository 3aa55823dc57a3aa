"""A part's own settings identify a model, as its name does."""

import dataclasses
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import byte_model

import transformer as tj
from transformer.part_records import own_settings


def alibi(scores, head, query, key, strength=1.0):
    return scores - strength * abs(query - key)


def scaled(factor, params, x, config, call):
    return factor * tj.FEED_FORWARD.apply(params, x, config, call)


@dataclasses.dataclass(frozen=True)
class Scaled:
    factor: float

    def __call__(self, *arguments):
        return scaled(self.factor, *arguments)

    def weights(self, config):
        return tj.FEED_FORWARD.weights(config)


def part(apply=tj.FEED_FORWARD.apply, weights=tj.FEED_FORWARD.weights, **options):
    return tj.Part("scaled", weights, apply, **options)


WAYS = {
    "a partial score_mod": ("score_mod", "strength", lambda s: partial(alibi, strength=s)),
    "a partial apply": ("feed_forward_part", "factor", lambda s: part(partial(scaled, s))),
    "a dataclass": ("feed_forward_part", "factor", lambda s: part(Scaled(s))),
    "a dataclass's method": ("feed_forward_part", "factor", lambda s: part(weights=Scaled(s).weights)),
    "a closure": ("feed_forward_part", "s", lambda s: part(lambda *rest: scaled(s, *rest), settings={"s": s})),
}


@pytest.mark.parametrize("way", WAYS)
def test_load_takes_only_the_settings_that_were_saved(tmp_path, way):
    field, name, make = WAYS[way]
    byte_model(num_layers=1, **{field: make(0.5)}).save(tmp_path)
    right, wrong = make(0.5), make(2.0)
    with pytest.raises(tj.UserError, match=rf"\({name}=0.5\), and was given \w+\({name}=2.0\)"):
        tj.load(tmp_path, parts=[wrong])
    config = tj.load(tmp_path, parts=iter([wrong, right])).config
    assert getattr(config, field) is right and hash(config) == hash(config.replace())


def test_a_plain_function_and_a_partial_of_it_differ(tmp_path):
    byte_model(num_layers=1, score_mod=alibi).save(tmp_path)
    with pytest.raises(tj.UserError, match=r"was given alibi\(strength=3\)"):
        tj.load(tmp_path, parts=[partial(alibi, strength=3)])
    with pytest.warns(UserWarning, match="cannot tell apart the 2"):
        tj.load(tmp_path, parts=[alibi, partial(alibi)])


def test_any_value_is_recorded_as_json_without_an_address():
    values = {
        "array": jnp.arange(2.0),
        "dtype": jnp.bfloat16,
        "function": partial(jax.nn.gelu, approximate=False),
        "limit": float("inf"),
        "number": np.float32(0.5),
        "object": object(),
        "set": frozenset("ba"),
        "tuple": (1, None),
    }
    recorded = own_settings(partial(alibi, **values))
    assert recorded == json.loads(json.dumps(recorded, allow_nan=False))
    assert list(recorded.values()) == [
        [0, 1], "bfloat16", "gelu(approximate=False)", "inf", 0.5, "object", ["a", "b"], [1, None]
    ]  # fmt: skip
    large = [own_settings(partial(alibi, strength=np.arange(5000) == n)) for n in (2000, 2001)]
    assert large[0] != large[1] and len(str(large[0])) < 80


def test_settings_of_one_name_in_both_functions_are_both_kept():
    assert own_settings(part(Scaled(1), Scaled(2).weights)) == {"factor": 1, "weights.factor": 2}
    with pytest.raises(tj.UserError, match="hashable"):
        part(settings={"sizes": [1, 2]})
