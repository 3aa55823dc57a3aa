"""The real TPU and GPU compilers, with no accelerator. `make tpu` and `make cuda` run these."""

import json
import re
import subprocess

import pytest
from helpers import command, python

SMALL = ["tiny", "--model.vocab-size", 256, "--model.max-len", 256, "--model.num-layers", 1, "--model.d-model", 256]
SMALL += ["--batch-size", 8, "--optimizer.name", "adamw"]
SPLASH = {"splash fwd", "splash dq", "splash dkv"}
CUDNN = {"cudnn fmhaSoftmax", "cudnn fmhaSoftmaxBackward"}  # with a bias, they have other names
tpu, cuda = pytest.mark.tpu, pytest.mark.cuda


def plan(*words):
    done = subprocess.run(command("plan", *words, "--json"), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def gigabytes(result, kind="", loop=""):
    rows = [row for row in result["collectives"] if kind in row["kind"] and loop in (row["loop"] or "")]
    return sum(row["bytes"] for row in rows) / 1e9


@tpu
@pytest.mark.parametrize(("target", "mesh"), [("v5e-8", ["--mesh.fsdp", 2, "--mesh.tensor", 2]), ("v6e-1", [])])
def test_a_small_step_compiles_with_the_splash_kernel(target, mesh):
    result = plan(*SMALL, *mesh, "--target", target)
    assert (result["method"], result["dtype"], result["fits"]) == ("compiler", "bfloat16", True)
    assert set(result["kernels"]) == SPLASH
    assert result["estimated_bytes"]["weights"] * 3 < result["bytes_per_device"] < result["device_bytes"]


@tpu
def test_llama_7b_does_not_fit_one_chip():
    result = plan("llama-7b", "--target", "v5e-1")
    assert not result["fits"] and result["bytes_per_device"] > 12 * result["parameters"]


@tpu
def test_gpt2_on_a_v5e_8():
    result = plan("gpt2-124m", "--target", "v5e-8")
    assert result["fits"] and result["tokens_per_step"] == 2**19 and set(result["kernels"]) == SPLASH
    assert 284 < result["estimated_compute_ms"] <= 500  # its arithmetic at the chips' peak takes 284
    assert 4 * result["parameters"] / 1e9 <= gigabytes(result, "all-reduce") <= 0.7
    assert gigabytes(result, loop="micro_batches") == 0


@tpu
def test_llama_on_a_v5e_64():
    result = plan("llama-7b", "--model.num-layers", 2, "--target", "v5e-64")
    assert gigabytes(result) <= 4.5 and gigabytes(result, loop="loss") == 0
    assert gigabytes(result, "reduce-scatter") >= 2 * result["parameters"] / 1e9 * 0.99
    assert gigabytes(result, "all-reduce") < 0.1
    whole = plan("llama-7b", "--target", "v5e-64")
    assert whole["fits"] and whole["method"] == "compiler"


@tpu
def test_meshes_on_every_kind_of_slice():
    python("""if True:
        import jax, numpy as np, transformer as tj
        from train.tools.targets import open_target
        for name in ("v6e-16", "v6e-64", "v4-128", "v5p-128"):
            devices = open_target(name).devices
            assert set(tj.make_mesh(tensor=2, devices=devices).devices.flat) == set(devices)

        from jax.experimental import topologies
        devices = topologies.get_topology_desc("v5e:2x4", "tpu", num_slices=2).devices
        mesh = tj.make_mesh(fsdp=4, tensor=2, devices=devices)
        assert [{device.slice_index for device in part.flat} for part in mesh.devices] == [{0}, {1}]

        mesh = jax.sharding.Mesh(np.array(open_target("v5e-4").devices), ("data",))
        config = tj.Config(vocab_size=64, num_layers=1, dtype="bfloat16")
        whole, by_row = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in ((), ("data",)))
        params = jax.eval_shape(lambda: tj.init_params(jax.random.key(0), config))
        forward = jax.jit(lambda p, t: tj.forward(p, t, config).logits, in_shardings=(whole, by_row))
        tokens = jax.ShapeDtypeStruct((4, 128), np.int32, sharding=by_row)
        assert "splash" in forward.lower(params, tokens).compile().as_text()
    """)


@cuda
def test_gpt2_on_8_h100s(tmp_path):
    result = plan("gpt2-124m", "--model.num-layers", 2, "--target", "h100-8", "--hlo", tmp_path / "step.hlo")
    assert result["fits"] and result["remark"] is None and set(result["kernels"]) == CUDNN
    assert 1 <= gigabytes(result) / (4 * result["parameters"] / 1e9) < 1.1
    assert gigabytes(result, loop="micro_batches") == 0
    assert result["host_waits"] == 0
    weights = result["parameters_by_part"]["attention"] + result["parameters_by_part"]["feed-forward"] + 50257 * 768
    matmul_ms = 1e3 * 6 * weights * result["tokens_per_step"] / 8 / (0.7 * 989e12)
    assert result["estimated_step"]["ms_by_kind"]["matmul"] == pytest.approx(matmul_ms, rel=0.05)
    text = (tmp_path / "step.hlo").read_text()
    assert not re.search(r"\[\d+,1,1024,1024\]", text)
    workspaces = re.findall(r"u8\[(\d+)\]\{0\}\) custom-call.*fmhaSoftmaxBackward", text)
    assert workspaces and min(map(int, workspaces)) > 0  # so cuDNN built its plans


@cuda
@pytest.mark.parametrize("mesh", [[], ["--mesh.expert", 4]], ids=["data", "expert"])
def test_packed_rows_and_experts_never_make_the_host_wait(mesh):
    experts = ["--model.num-layers", 2, "--model.num-experts", 8, "--batch-size", 128, "--micro-batches", 2]
    result = plan(*SMALL, *experts, *mesh, "--target", "h100-8")
    assert set(result["kernels"]) == CUDNN and result["host_waits"] == 0


@cuda
def test_the_built_in_parts_never_make_the_host_wait():
    mixers = "delta,latent_attention,sink_attention,gated_attention,partial_rope,value_embeddings"
    parts = ["--model.attention-part", mixers, "--model.feed-forward-part", "routed_experts(shared=64),feed_forward"]
    layers = ["--model.num-layers", 6, "--model.num-experts", "4,0", "--model.qk-norm", "false"]
    assert plan(*SMALL, *parts, *layers, "--target", "h100-1")["host_waits"] == 0


@cuda
def test_cudnn_serves_heads_of_256_on_an_h100():
    assert set(plan(*SMALL, "--model.head-dim", 256, "--target", "h100-1")["kernels"]) == CUDNN


@cuda
def test_llama_on_8_h100s():
    result = plan("llama-7b", "--model.num-layers", 2, "--batch-size", 32, "--target", "h100-8")
    assert set(result["kernels"]) == CUDNN
    assert gigabytes(result) <= 4.5 and gigabytes(result, loop="loss") == 0
    assert gigabytes(result, "reduce-scatter") >= 2 * result["parameters"] / 1e9 * 0.99
    assert gigabytes(result, "all-reduce") < 0.1


@cuda
def test_an_encoder_with_2_key_heads_on_4_h200s():
    model = ["--model.causal", "false", "--model.num-kv-heads", 2, "--model.num-heads", 4, "--model.remat", "attention"]
    assert set(plan(*SMALL, *model, "--mesh.tensor", 4, "--target", "h200-8")["kernels"]) == CUDNN


@cuda
def test_an_a100_gets_a_bias_and_is_not_asked_for_its_gradient(tmp_path):
    result = plan(*SMALL, "--target", "a100-1", "--hlo", tmp_path / "step.hlo")
    assert set(result["kernels"]) == {"cudnn fmhaScaleBiasSoftmax", "cudnn fmhaScaleBiasSoftmaxBackward"}
    (results,) = re.findall(
        r"= \((.*?)\) custom-call.*fmhaScaleBiasSoftmaxBackward", (tmp_path / "step.hlo").read_text()
    )
    assert results.count("bf16[") == 3  # for q, k and v


@cuda
def test_tokens_without_boundaries_need_no_bias(tmp_path):
    (tmp_path / "ids.bin").write_bytes(bytes([1, 0, 2, 0, 3, 0]) * 2000)
    result = plan(*SMALL, "--data", tmp_path / "ids.bin", "--target", "a100-1")
    assert set(result["kernels"]) == CUDNN


LONG = ["llama-7b", "--model.max-len", 32768, "--mesh.sequence", 8]


@tpu
def test_llama_at_32768_tokens_fits_a_v5e_64():
    result = plan(*LONG, "--batch-size", 32, "--micro-batches", 4, "--mesh.fsdp", 8, "--target", "v5e-64")
    assert result["fits"] and set(result["kernels"]) == SPLASH and gigabytes(result, "all-to-all") > 0


@tpu
def test_mixtral_fits_a_v5p_128():
    result = plan("mixtral-8x7b", "--mesh.expert", 8, "--mesh.fsdp", 8, "--target", "v5p-128")
    assert result["fits"] and result["method"] == "compiler" and gigabytes(result, loop="loss") == 0


@cuda
def test_llama_at_32768_tokens_fits_8_h100s():
    result = plan(*LONG, "--batch-size", 32, "--micro-batches", 32, "--target", "h100-8")
    assert result["fits"] and set(result["kernels"]) == CUDNN and gigabytes(result, loop="loss") == 0
    # Each device trades its eighth of q, k, v and the result: forward, again when rematerialised, and backward.
    assert gigabytes(result, "all-to-all") == pytest.approx(3 * 4 * 32 * 2**20 * 4096 * 2 / 8 / 1e9, rel=0.05)


@cuda
def test_mixtral_fits_64_h100s():
    result = plan("mixtral-8x7b", "--mesh.expert", 8, "--mesh.fsdp", 8, "--target", "h100-64")
    assert result["fits"] and set(result["kernels"]) == CUDNN and gigabytes(result, loop="loss") == 0
    assert gigabytes(result) < 400 and gigabytes(result, "all-reduce") < 0.1
    # A device exchanges its 64th of the experts in each micro-batch: forward, again when rematerialised, and backward.
    assert gigabytes(result, "all-to-all") == pytest.approx(3 * 4 * 32 * 8 * 3 * 4096 * 14336 * 2 / 64 / 1e9, rel=0.05)
    assert result["host_waits"] == 0
