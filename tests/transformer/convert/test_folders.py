"""A Hugging Face folder's side files, the Hub, and where an export is written. test_parity_folders.py has the rest."""

import os
import subprocess
import sys
import warnings

import huggingface_hub
import pytest
from folders import FITS, edit_json, make_folder, read_json
from helpers import byte_model, close, same_bits

import transformer as tj
from transformer.convert.hf import weights
from transformer.convert.hf.families import read_config, write_config
from transformer.convert.hf.gpt_oss import GPT_OSS

SAMPLING = dict(do_sample=True, temperature=0.7, top_p=0.8)
SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.fixture
def folder(tmp_path):
    byte_model(num_layers=1).save(tmp_path / "hf", format="hf")
    return tmp_path / "hf"


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_survive_our_format_and_an_export(file, folder, tmp_path):
    if file == "config.json":  # where older folders have them
        (folder / "generation_config.json").unlink()
    settings = SAMPLING | dict(eos_token_id=[256, 10])
    edit_json(folder / file, **settings)
    tj.load(folder).save(tmp_path / "saved")
    model = tj.load(tmp_path / "saved")
    model.save(tmp_path / "out", format="hf")
    assert model.tokenizer.end_ids == [10, 256]
    assert read_json(tmp_path / "out/generation_config.json").items() >= settings.items()
    assert "temperature" not in read_json(tmp_path / "out/config.json")


def test_generation_settings_that_a_call_leaves_out_are_named(folder):
    edit_json(folder / "generation_config.json", **SAMPLING, repetition_penalty=1.0)
    model = tj.load(folder)
    with pytest.warns(UserWarning, match="suggests temperature=0.7, top_p=0.8"):
        model.stream("a", folder_settings=False)
    with warnings.catch_warnings(action="error"):
        model.stream("a", temperature=0)
    edit_json(folder / "generation_config.json", repetition_penalty=1.1)
    with pytest.warns(UserWarning, match="repetition_penalty=1.1, which is not applied"):
        tj.load(folder).stream("a", temperature=0, folder_settings=False)


@pytest.mark.parametrize("lower", [True, False])
def test_do_lower_case_overrules_tokenizer_json(lower, tmp_path):
    tokenizer = tj.load(make_folder(tmp_path, "bert", "bert", do_lower_case=lower)).tokenizer
    assert tokenizer.decode(tokenizer.encode("The grass")) == ("the grass" if lower else "The grass")


@pytest.mark.parametrize(
    ("family", "settings", "window"),
    [
        ("mistral", dict(layer_types=[SLIDING] * 5), 3),
        ("mistral", dict(layer_types=[FULL] * 5), None),
        ("mistral", dict(layer_types=[SLIDING, FULL, SLIDING, FULL, SLIDING]), (3, None)),
        ("mistral", dict(layer_types=[SLIDING, *[FULL] * 4], max_position_embeddings=3), None),
        ("qwen2", dict(max_window_layers=3), (None, None, None, 3, 3)),
        ("qwen3", dict(max_window_layers=5), None),
        ("qwen3", dict(max_window_layers=1, use_sliding_window=False), None),
        ("qwen3", dict(max_window_layers=4, layer_types=[FULL, SLIDING, SLIDING, FULL, SLIDING]), (None, 3, 3)),
    ],
)
def test_layers_slide_as_the_folder_says_with_the_shortest_period(family, settings, window):
    shared = dict(model_type=family, num_hidden_layers=5, sliding_window=3, use_sliding_window=True)
    _, config = read_config(shared | settings)
    assert config.window == window
    assert read_config(write_config(config, family))[1].window == window


@pytest.mark.parametrize(("family", "window"), [("gpt2", (3, None)), ("qwen2", (3, 5)), ("bert", (None, 3))])
def test_a_family_that_cannot_have_the_windows_refuses_by_name(family, window, tmp_path):
    with pytest.raises(tj.UserError, match=f"closest is {family}, which cannot have window="):
        byte_model(**FITS[family], window=window).save(tmp_path / "out", format="hf")


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config.json", dict(is_causal=False), "is_causal=False"),
        ("config.json", dict(transformers_weights="other.safetensors"), "transformers_weights"),
        ("config.json", dict(architectures="GPT2LMHeadModel"), "architectures in .* must be a list"),
        ("tokenizer_config.json", dict(fast_tokenizer_files=["tokenizer.4.0.json"]), "fast_tokenizer_files"),
        ("tokenizer_config.json", dict(do_lower_case="false"), "do_lower_case in .* true or false"),
        ("tokenizer_config.json", dict(model_max_length="512"), "model_max_length in .* whole number"),
        ("tokenizer_config.json", dict(eos_token=256), "eos_token in .* a text"),
    ],
)
def test_a_key_that_cannot_be_applied_is_named(file, settings, message, folder):
    edit_json(folder / file, **settings)
    with pytest.raises(tj.UserError, match=message):
        tj.load(folder)


def test_an_unknown_tokenizer_class_gets_a_notice(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="FunnelTokenizer")
    with pytest.warns(UserWarning, match="FunnelTokenizer .* is not applied"):
        assert tj.load(folder).tokenizer.encode("a") == [97]


def test_an_export_says_that_it_lacks_a_tokenizer_that_was_never_read(folder, tmp_path):
    (folder / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="gets no tokenizer"):
        tj.load(folder).save(tmp_path / "out", format="hf")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub's client: the branch "main" and the tag "v1" of one model, and a list of downloads."""
    commits, fetched = {"main": "a" * 40, "v1": "b" * 40}, []

    def snapshot_download(name, allow_patterns, revision):
        commit = commits.get(revision or "main", revision)
        source, snapshot = tmp_path / commit, tmp_path / "snapshots" / commit
        snapshot.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in source.glob(pattern):
                fetched.append(file.name)
                (snapshot / file.name).write_bytes(file.read_bytes())
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return tmp_path / commits["main"], tmp_path / commits["v1"], fetched


def test_revision_chooses_the_commit(hub, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 20_000)
    newest, tagged, _ = hub
    byte_model(num_layers=1).save(newest, format="hf")
    byte_model(**FITS["llama"]).save(tagged, format="hf")
    assert tj.load("someone/model").config.num_layers == 1
    assert same_bits(tj.load("someone/model", revision="v1").params, byte_model(**FITS["llama"]).params)
    with pytest.raises(tj.UserError, match="Only Hub models"):
        tj.load(newest, revision="v1")


@pytest.mark.parametrize(
    "settings",
    [
        dict(model_type="mamba"),
        dict(quantization_config={"bits": 4}),
        dict(quantization_config={"quant_method": "mxfp4"}),
        dict(quantization_config={"quant_method": "fp8"}, model_type="gpt_oss", architectures=None),
        dict(quantization_config={"bits": 4}, model_type="gemma3", architectures=None),
        dict(text_config={"final_logit_softcapping": 30.0}, model_type="gemma3", architectures=None),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(settings, hub):
    newest, _, fetched = hub
    byte_model().save(newest, format="hf")
    edit_json(newest / "config.json", **settings)
    with pytest.raises(tj.UserError, match=next(iter(settings))):
        tj.load("someone/model")
    assert "config.json" in fetched and weights.SINGLE not in fetched


def test_what_a_part_refuses_is_refused_before_the_weights_are_fetched(hub, monkeypatch):
    newest, _, fetched = hub
    byte_model().save(newest, format="hf")
    edit_json(newest / "config.json", model_type="gpt_oss", architectures=None)
    monkeypatch.setitem(GPT_OSS.fixed, "gated", False)
    with pytest.raises(tj.UserError, match="gated=True"):
        tj.load("someone/model")
    assert weights.SINGLE not in fetched


def test_a_tokenizer_is_refused_before_the_weights_are_fetched(hub):
    newest, _, fetched = hub
    byte_model().save(newest, format="hf")
    edit_json(newest / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.json"])
    with pytest.raises(tj.UserError, match="fast_tokenizer_files"):
        tj.load("someone/model")
    assert weights.SINGLE not in fetched


@pytest.mark.parametrize("kind", ["hf", "orbax"])
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_modes_follow_the_umask(kind, umask, tmp_path):
    before = os.umask(umask)
    try:
        byte_model().save(tmp_path / "out", format=kind)
    finally:
        os.umask(before)
    for path in tmp_path.rglob("*"):
        assert path.stat().st_mode & 0o777 == (0o777 if path.is_dir() else 0o666) & ~umask, path


@pytest.mark.parametrize("kind", ["hf", "orbax"])
def test_export_fills_the_current_folder_in_place(kind, folder, cli, tmp_path, monkeypatch):
    out = tmp_path / "disk"
    (out / "lost+found").mkdir(parents=True)
    inode = out.stat().st_ino
    monkeypatch.chdir(out)
    cli("export", folder, "--out", ".", "--format", kind)
    assert out.stat().st_ino == inode and not list(out.glob(".*"))  # a mount point could not have been replaced
    assert same_bits(tj.load(out).params, tj.load(folder).params)


def export_after(preparation, *words):
    code = f"import os, resource, sys; from train.cli import main; {preparation}; sys.exit(main(sys.argv[1:]))"
    return subprocess.run([sys.executable, "-c", code, "export", *words], capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hf", "orbax"])
def test_export_without_room_is_one_message(kind, tmp_path):
    byte_model(d_model=128).save(tmp_path / "model", format="hf")
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    done = export_after(limit, tmp_path / "model", "--out", tmp_path / "out", "--format", kind)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "disk is full" in done.stderr, done.stderr
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.slow
def test_the_next_export_clears_what_a_killed_one_left(folder, cli, tmp_path):
    kill = "import safetensors.numpy; safetensors.numpy.save_file = lambda *args: os.kill(os.getpid(), 9)"
    assert export_after(kill, folder, "--out", tmp_path / "out").returncode == -9
    assert list(tmp_path.glob(".*partial/config.json"))
    cli("export", folder, "--out", tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["hf", "out"]


def test_a_sentence_model_needs_no_lm_head_and_takes_a_prompt_by_name(tmp_path):
    shape = dict(norm="rms", positions="rotary", gated=True, activation="silu", bias=False, qk_norm=True)
    model = byte_model(**shape, head="none", tie_embeddings=False)
    model.details["pooling"] = {"mode": "last", "normalize": True, "prompts": {"query": "Find: "}}
    model.save(tmp_path / "model", format="hf")
    edit_json(tmp_path / "model/config.json", architectures=["Qwen3ForCausalLM"], tie_word_embeddings=False)
    loaded = tj.load(tmp_path / "model")
    close(loaded.embed("cats", prompt_name="query"), model.embed("Find: cats"))
    with pytest.raises(tj.UserError, match="no prompt named 'passage'. It has: query, document"):
        loaded.embed("cats", prompt_name="passage")
