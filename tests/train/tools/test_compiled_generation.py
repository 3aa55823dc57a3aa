"""Decoding, and the end of a LoRA run, by the real GPU compiler. `make cuda` runs these."""

import json
import math

import numpy as np
import pytest
from helpers import python
from test_compilers import plan

from transformer.convert.hf.families import read_config
from transformer.convert.hf.weights import tensor_rows
from transformer.trees import flatten
from transformer.weights.spec import model_spec

pytestmark = pytest.mark.cuda
LLAMA_8B = dict(model_type="llama", architectures=["LlamaForCausalLM"], vocab_size=128256, hidden_size=4096)
LLAMA_8B |= dict(intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192)
LLAMA_8B |= dict(num_hidden_layers=32)
PROGRAM = """if True:
    import json, jax, numpy as np, transformer as tj
    from train.tools.hlo import Compiled
    from train.tools.plan_generation import abstract_request, abstract_weights, compile_decoding
    from train.tools.targets import open_target
    from transformer.inference import programs
    from transformer.inference.options import Options

    mesh = tj.make_mesh(devices=open_target("h100-1").devices)
    config = tj.Config(vocab_size=2048, max_len=64, d_model=512, num_layers=1, dtype="bfloat16", **{changes})
    params = abstract_weights(config, mesh, int8={int8})
    if {beams} > 1:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            search = programs.compiled_search(config, {beams}, 1, ())
            program = search.lower(params, abstract_request(config, 2, 64, mesh), Options().search).compile()
    else:
        program = compile_decoding(params, config, 2, 64, mesh)
    compiled = Compiled(program.as_text())
    print(json.dumps(dict(
        waits=[(wait.opcode, len(place.loops)) for wait, place in compiled.host_waits()],
        steps=[place.runs for i, place in compiled.walk() if i.opcode == "while" and len(place.loops) == 2],
    )))
"""


def llama_8b(folder):
    """A model directory whose weights are a hole in a sparse file, and take no room."""
    family, config = read_config(LLAMA_8B)
    spec, header, end = flatten(model_spec(config)), {}, 0
    for path, place, name, layout in tensor_rows(family, config):
        shape = layout.write(np.broadcast_to(False, spec[path].shape)[place]).shape
        header[name] = dict(dtype="BF16", shape=shape, data_offsets=[end, end := end + 2 * math.prod(shape)])
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    return ["--init", folder, "--target", "h100-1"]


@pytest.mark.parametrize(
    "case",
    [{}, {"changes": {"num_experts": 8, "gated": True, "bias": False}}, {"int8": True, "beams": 3}],
    ids=["dense", "experts", "int8 with beams"],
)
def test_the_host_never_waits_inside_a_token(case):
    found = json.loads(python(PROGRAM.format(**{"changes": {}, "int8": False, "beams": 1} | case)))
    loops = 2 if "beams" in case else 1  # over groups of tokens, and in a search also over the prompt's chunks
    assert found["waits"] == [["while", 0]] * loops
    assert found["steps"] and all(runs % 4 == 0 for runs in found["steps"])


def test_an_8b_model_generates_on_one_h100(tmp_path):
    result = plan(*llama_8b(tmp_path), "--model.max-len", 8192, "--generate")
    assert result["fits"] and result["rows"] >= 16 and result["weights"] == 2 * 8_030_261_248
    assert result["cache"] == pytest.approx(result["rows"] * 32 * 2 * 8192 * 1024 * 2, rel=0.01)
    assert result["weights"] + result["cache"] < result["bytes_per_device"] < result["device_bytes"]


def test_a_lora_run_of_an_8b_model_ends_on_one_h100(tmp_path):
    result = plan(
        *llama_8b(tmp_path), "--model.max-len", 1024, "--lora-rank", 16, "--batch-size", 4, "--model.remat", "full"
    )
    assert result["fits"] and result["method"] == "compiler" and 8.0e9 < result["parameters"] < 8.1e9
    assert 4 * result["parameters"] < result["merge_bytes"] < 1.05 * 4 * result["parameters"]
    assert result["merge_bytes"] <= result["bytes_per_device"]
