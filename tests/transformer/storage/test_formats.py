import json
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import FITS, ROTARY, edit_json
from helpers import byte_model, close, python, random_tokens, same_bits
from safetensors.numpy import load_file, save_file

import transformer as tj
from transformer.convert.hf import weights
from transformer.storage import checkpoint


@pytest.fixture
def folder(tmp_path):
    byte_model().save(tmp_path / "hf", format="hf")
    return tmp_path / "hf"


@pytest.mark.parametrize("family", FITS)
def test_export_then_import_returns_the_same_bits(family, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 20_000)
    model = byte_model(**FITS[family])
    model.details |= {"family": family, "pooling": {"mode": "cls", "normalize": True, "max_len": 9, "lower": False}}
    model.save(tmp_path, format="hf")
    back = tj.load(tmp_path)
    assert (tmp_path / weights.INDEX).exists() and back.details == model.details
    assert same_bits(back.params, model.params) and back.tokenizer.encode("é") == [195, 169]
    tokens = random_tokens((1, 9))
    close(*(tj.forward(m.params, tokens, m.config).hidden for m in (back, model)))


def test_a_model_without_biases_exports_with_zero_ones(tmp_path):
    model, tokens = byte_model(bias=False), random_tokens((1, 9))
    model.save(tmp_path, format="hf")
    close(*(tj.forward(m.params, tokens, m.config).logits for m in (tj.load(tmp_path), model)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [(dict(positions="sinusoidal"), "positions='sinusoidal'"), (ROTARY | dict(gated=False), "gated=False")],
)
def test_an_export_that_does_not_fit_names_the_setting(changes, message, tmp_path):
    with pytest.raises(tj.UserError, match=message):
        byte_model(**changes).save(tmp_path / "out", format="hf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stored", [np.float16, jnp.bfloat16])
def test_narrow_weights_dtypes_and_meshes(folder, stored):
    file = folder / "model.safetensors"
    save_file({name: x.astype(stored) for name, x in load_file(file).items()}, file)
    expected = jax.tree.map(lambda x: np.asarray(x).astype(stored).astype(np.float32), byte_model().params)
    sharded = tj.load(folder, mesh=tj.make_mesh(fsdp=8))
    assert same_bits(sharded.params, expected) and sharded.params["embed"]["tokens"].addressable_shards[
        0
    ].data.shape == (257, 2)
    narrow = tj.load(folder, dtype="bfloat16")
    assert (
        narrow.params["embed"]["tokens"].dtype == narrow.config.dtype == "bfloat16"
        and narrow.generate("a", max_new_tokens=2)[0].tokens
    )


def test_harmless_keys_are_ignored_and_the_two_gelus_differ(folder):
    for name, ours in (("gelu", "gelu"), ("gelu_new", "gelu_tanh")):
        edit_json(
            folder / "config.json",
            activation_function=name,
            _name_or_path="x",
            task_specific_params={},
            use_cache=False,
        )
        assert tj.load(folder).config.activation == ours


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(model_type="mamba"), "'mamba' is not supported"),
        (dict(architectures=["GPT2DoubleHeadsModel"]), "GPT2DoubleHeadsModel"),
        (dict(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx"),
        (dict(quantization_config={"bits": 4}), "quantization_config"),
        (dict(activation_function="mish"), "mish"),
        (dict(model_type="llama", architectures=None, rope_scaling={"rope_type": "longrope"}), "longrope"),
        (dict(n_layer=3), "lacks tensor h.2"),
        (dict(n_layer=1), "unexpected tensor h.1"),
        (dict(n_inner=32), r"c_fc.* has shape \(.*64.*implies"),
    ],
)
def test_a_folder_that_would_compute_something_else_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(tj.UserError, match=message):
        tj.load(folder)


@pytest.mark.parametrize(
    ("file", "key"), [("generation_config.json", "eos_token_id"), ("sentence_bert_config.json", "max_seq_length")]
)
def test_a_quoted_number_in_a_side_file_is_named(tmp_path, file, key):
    byte_model().save(tmp_path, format="hf")
    (tmp_path / "modules.json").write_text("[]")
    (tmp_path / file).write_text(json.dumps({key: "256"}))
    with pytest.raises(tj.UserError, match=f"{key} in .* whole number"):
        tj.load(tmp_path)


def test_truncated_pickled_and_escaping_weights_are_refused(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(tj.UserError, match="truncated"):
        tj.load(folder)
    file.rename(folder.parent / "outside.safetensors")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(tj.UserError, match="Pickled"):
        tj.load(folder)
    (folder / weights.INDEX).write_text(json.dumps({"weight_map": {"wte.weight": "../outside.safetensors"}}))
    with pytest.raises(tj.UserError, match="outside its directory"):
        tj.load(folder)


HUB = """
import http.server, os, sys, threading
class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404); self.send_header("X-Error-Code", "RepoNotFound"); self.end_headers()
    def log_message(self, *args): pass
server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_CACHE=CACHE)
os.environ.update(HF_HUB_OFFLINE="0", NO_PROXY="127.0.0.1")
import transformer
def attempt(name):
    try: print(transformer.load(name))
    except transformer.UserError as error: print(error)
attempt("someone/mistyped")
server.shutdown(); server.server_close()
attempt("someone/absent")
attempt("someone/downloaded")
print("torch" in sys.modules)
"""


@pytest.mark.slow
def test_a_mistyped_name_no_network_and_a_downloaded_model(folder, tmp_path):
    repo = tmp_path / "hub" / "models--someone--downloaded"
    shutil.copytree(folder, repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text("a" * 40)
    mistyped, absent, downloaded, torch = python(f"CACHE = {str(repo.parent)!r}" + HUB).splitlines()
    assert (
        "no such model" in mistyped
        and "cannot be reached" in absent
        and downloaded.startswith("Model(")
        and torch == "False"
    )


def test_a_saved_model_round_trips_and_is_never_overwritten(tmp_path):
    model = byte_model(**ROTARY, scan=True)
    model.save(tmp_path / "model")
    back = tj.load(tmp_path / "model")
    assert same_bits(back.params, model.params) and back.config == model.config.replace(scan=None)
    for kind in ("orbax", "hf"):
        with pytest.raises(tj.UserError, match="not empty"):
            model.save(tmp_path / "model", format=kind)
    edit_json(tmp_path / "model" / checkpoint.MANIFEST, format_version=99)
    with pytest.raises(tj.UserError, match="format version 99"):
        tj.load(tmp_path / "model")


def test_damage_to_any_file_is_found(tmp_path):
    byte_model().save(tmp_path)
    for file in [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]:
        whole = file.read_bytes()
        middle = whole.index(b"d_model") if file.name == checkpoint.MANIFEST else len(whole) // 2
        for damaged in (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], whole[:middle], None):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(tj.UserError, match="damaged"):
                tj.load(tmp_path)
        file.write_bytes(whole)


def test_a_part_must_be_supplied(tmp_path):
    part = tj.Part("os.system", tj.FEED_FORWARD.weights, tj.FEED_FORWARD.apply)
    byte_model(feed_forward_part=part).save(tmp_path)
    with pytest.raises(tj.UserError, match=r"feed_forward_part 'os.system'.*parts=\["):
        tj.load(tmp_path)
    assert tj.load(tmp_path, parts=[part]).config.feed_forward_part is part
