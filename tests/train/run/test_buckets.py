"""Runs, data and models in buckets, against local servers."""

import gzip
import json
import os
import subprocess
import sys
import threading
import time
import uuid

import numpy as np
import pytest
from helpers import FLAGS, SHAPE, byte_model, close, losses, prose, recipe, same_bits
from servers import buckets, default_gcs_client, free_port

import transformer as tj
from train import fit
from train.data import token_store, token_writer
from train.data.corpus import Corpus
from train.data.files import find_files
from train.data.read import Reading
from transformer.storage import bucket, checkpoint, files, lease, transfer
from transformer.storage.run_folder import RunFolder

pytestmark = pytest.mark.services
RENEW, EXPIRY = 0.5, 4.0
COMMAND = f"""
import sys
from train.cli import main
from transformer.storage import lease
lease.RENEW_SECONDS, lease.EXPIRY_SECONDS = {RENEW}, {EXPIRY}
sys.exit(main())
"""


@pytest.fixture(scope="module")
def relays():
    with buckets() as found:
        yield found


@pytest.fixture(params=["s3", "gs", "gs-default"])
def root(request, relays, monkeypatch):
    if request.param == "gs-default":  # in this process only
        client = default_gcs_client()
        monkeypatch.setattr(bucket, "_client", lambda scheme: client)
    monkeypatch.setattr(lease, "RENEW_SECONDS", RENEW)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", EXPIRY)
    return files.any_path(f"{request.param[:2]}://bucket/{uuid.uuid4().hex[:8]}")


@pytest.fixture
def relay(relays, root):
    relay = relays[root.scheme]
    yield relay
    relay.is_away, relay.watch = False, lambda data: None


@pytest.fixture(scope="module")
def chosen(corpus):
    return recipe(corpus, checkpoint_every=2, keep_checkpoints=2, eval_every=2, model={"dropout": 0.1})


@pytest.fixture(scope="module")
def local_run(chosen, tmp_path_factory):
    return fit(chosen.replace(out=tmp_path_factory.mktemp("local")))


def start(*words, **environment):
    words = [sys.executable, "-P", "-c", COMMAND, *map(str, words)]
    return subprocess.Popen(words, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(process):
    printed = process.communicate(timeout=300)[0].decode()
    assert process.returncode == 0, printed
    return printed


def stop_at(step):
    def stop(row):
        if row["step"] == step:
            raise KeyboardInterrupt

    return stop


def copy(source, target):
    if bucket.in_bucket(source):
        transfer.download(source, target, transfer.names_in(source))
    else:
        transfer.upload(source, target, transfer.names_in(source))
    return target


def test_a_run_resumes_to_a_local_runs_bits_and_every_command_reads_it(root, chosen, local_run, corpus, cli, tmp_path):
    (root / "text.txt.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    remote = chosen.replace(data=root / "*.gz", out=root / "run", profile=True)
    assert fit(remote, on_metrics=stop_at(3)).step == 3
    assert "Resuming from step 3" in cli("train", root / "run").err
    run = RunFolder(root / "run")
    assert run.steps() == [4, 6] and losses(run.metrics()) == losses(local_run.metrics)
    assert len(run.events.objects()) == 1 and run.profile.objects()
    assert not (run.path / lease.CLAIMS).objects()
    assert same_bits(tj.load(str(run.path), step="best").params, local_run.model.params)
    assert same_bits(tj.load(copy(run.path, tmp_path / "run")).params, local_run.model.params)

    (group,) = json.loads(cli("compare", run.path, "--json").out)
    assert group["val_loss"] == local_run.val_loss
    assert cli("eval", run.path, "--data", root / "text.txt.gz").out == cli("eval", run.path, "--data", corpus).out
    for format in ("hf", "orbax"):
        cli("export", run.path, "--out", root / format, "--format", format)
        assert same_bits(tj.load(root / format).params, local_run.model.params)
        assert "not empty" in cli("export", run.path, "--out", root / format, status=2).err
    assert "not a run directory" in cli("train", "--data", corpus, "--out", root / "hf", *FLAGS, status=2).err


def test_a_local_run_moves_to_a_bucket_and_a_damaged_step_is_set_aside(root, chosen, local_run, tmp_path):
    fit(chosen.replace(out=tmp_path), on_metrics=stop_at(4))
    run = RunFolder(copy(tmp_path, root))
    name = max(name for name in run.checkpoint(4).objects() if name.startswith("params/ocdbt"))
    content = (run.checkpoint(4) / name).read_bytes()
    (run.checkpoint(4) / name).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(tj.UserError, match="does not match its hash"):
        tj.load(root)
    assert same_bits(fit(chosen.replace(out=root)).model.params, local_run.model.params)
    assert (root / "checkpoints/4.damaged" / name).exists()


def test_lora_from_a_model_in_a_bucket(root, corpus, cli, tmp_path):
    byte_model(**SHAPE).save(root / "base", format="hf")
    tuned = recipe(corpus, init=root / "base", lora_rank=2, out=root / "run", steps=20, checkpoint_every=10)
    assert fit(tuned, on_metrics=stop_at(10)).step == 10
    resumed = fit(tuned)
    assert same_bits(resumed.model.params, fit(tuned.replace(out=tmp_path)).model.params)
    cli("export", root / "run", "--adapter", "--out", root / "adapter")
    for source in ("run", "adapter"):
        close(tj.load(root / source).params, resumed.model.params)


@pytest.mark.parametrize("at", [b"zarr.json", b"transformer.json"])
def test_a_kill_in_mid_save_loses_nothing(root, relay, chosen, local_run, at):
    fit(chosen.replace(out=root), on_metrics=stop_at(2))
    step_folders = (b"checkpoints/4/", b"checkpoints%2F4%2F")

    def kill(data):
        if data.startswith((b"PUT", b"POST", b"--==")) and any(name in data for name in step_folders) and at in data:
            process.kill()
            return b"HTTP/1.1 503 Away\r\n\r\n"

    relay.watch = kill
    process = start("train", root)
    assert process.wait(300) == -9
    relay.watch = lambda data: None
    assert RunFolder(root).steps() == [2] and (root / lease.CLAIMS).objects()
    printed = finish(start("train", root, "--steps", 6))
    assert "Resuming from step 2" in printed and "damaged" not in printed
    close(tj.load(root).params, local_run.model.params)  # a new process compiles with other options
    assert [row["step"] for row in RunFolder(root).metrics()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.filterwarnings("ignore:.*does not answer")
def test_a_server_that_is_away_for_a_while_costs_only_time(root, relay, chosen, local_run, corpus, cli):
    def cut(row):
        if row["step"] == 2:  # its save is on the way
            relay.is_away = True
            threading.Timer(EXPIRY + 4, setattr, (relay, "is_away", False)).start()

    cli("prepare", "--data", corpus, "--out", root / "tokens")
    run = fit(chosen.replace(data=root / "tokens", out=root / "run"), on_metrics=cut)
    assert same_bits(run.model.params, local_run.model.params) and same_bits(tj.load(run.out).params, run.model.params)
    assert losses(RunFolder(run.out).metrics()) == losses(local_run.metrics)


def test_a_second_writer_is_refused_and_one_that_was_replaced_changes_nothing(root, chosen, cli):
    def intrude(row):
        if row["step"] == 1:
            assert "Another trainer is writing" in cli("train", root, status=2).err
            (root / lease.CLAIMS / "2").touch()  # as if this trainer had been paused for long

    with pytest.raises(OSError, match="Another writer has taken over"):
        fit(chosen.replace(out=root), on_metrics=intrude)
    assert RunFolder(root).steps() == []


def test_of_writers_that_start_together_one_wins(relays):
    """On S3 alone: the other server ignores the condition of a write."""
    folder, outcomes, together = files.any_path("s3://bucket/race"), [], threading.Barrier(6)

    def write():
        together.wait()
        try:
            with lease.hold(folder, "refused"):
                outcomes.append("held")
                while len(outcomes) < 6:
                    time.sleep(0.1)
        except tj.UserError as error:
            outcomes.append(str(error))

    transfer.at_once(lambda _: write(), range(6))
    assert sorted(outcomes) == ["held"] + 5 * ["refused"]


def test_an_unfinished_export_is_no_model_and_the_next_clears_it(root, monkeypatch):
    def fail(path):
        raise OSError("cut off")

    with monkeypatch.context() as patched, pytest.raises(OSError, match="cut off"):
        patched.setattr(lease, "confirm", fail)
        byte_model().save(root, format="hf")
    assert (root / "model.safetensors").exists()
    with pytest.raises(tj.UserError, match="not a run directory"):
        tj.load(root)
    byte_model().save(root)
    assert not (root / "model.safetensors").exists() and same_bits(tj.load(root).params, byte_model().params)


def test_all_that_orbax_wrote_for_an_unfinished_model_counts_as_left_over(root, monkeypatch):
    monkeypatch.setattr(checkpoint, "_write_manifest", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        byte_model(num_layers=1).save(root)
    assert (root / "params").is_dir() and not files.contents(root)


def test_odd_names_are_listed_and_read_as_they_are(root):
    names = ["a b%20.txt", "std::vector/a::b.txt"]
    for name in names:
        (root / name).write_bytes(name.encode())
    found = files.any_path(f"{root}/**/*.txt").matches()
    assert found == [root / name for name in names]
    for path, name in zip(found, names, strict=True):
        with path.open("rb", 4) as file:
            assert file.seek(-3, os.SEEK_END) and file.read(9) == b"txt" and file.read(1) == b""
            assert file.seek(0) == 0 and file.read() == name.encode()


def test_a_listing_of_several_pages_is_whole_and_in_a_disks_order(root, relay):
    names = [f"{number % 3}{'/-'[number % 2]}{number}.bin" for number in range(1030)]
    transfer.at_once(lambda name: (root / name).touch(), [*names, ".hidden/x.bin"])
    pages = []
    relay.watch = lambda data: pages.append(b"continuation-token" in data or b"pageToken" in data)
    found = [path.key.removeprefix(f"{root.key}/") for path in find_files([str(root)])]
    assert found == sorted(names, key=lambda name: name.split("/"))
    assert any(pages) or root.scheme == "gs"  # that server sends one long page
    assert len(find_files([f"{root}/1/*.bin"])) == sum(name.startswith("1/") for name in names)


def test_large_corpora_are_read_by_range(root, relay, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(token_writer, "SHARD_TOKENS", 30_000)
    for module in (token_store, token_writer):
        monkeypatch.setattr(module, "SCAN_ITEMS", 1000)
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": prose(50, n)}) + "\n" for n in range(100)))
    cli("prepare", "--data", tmp_path / "text.jsonl", "--out", tmp_path / "tokens")
    ids = np.random.default_rng(0).integers(50_000, size=200_000)
    np.save(tmp_path / "ids.npy", ids.astype(">i4"))
    ids.astype("<u2").tofile(tmp_path / "ids.bin")
    copy(tmp_path, root)

    requests = []
    relay.watch = lambda data: requests.append(data)
    remote, local = (Corpus([f"{place}/tokens"], Reading()).ready_tokens() for place in (root, tmp_path))
    assert remote.describe() == local.describe() and len(remote.shards) > 3
    offsets = np.array([[5], [29_990], [len(local) - 20]]) + np.arange(20)
    np.testing.assert_array_equal(remote.read(offsets), local.read(offsets))
    reads = [data for data in requests if b".u16" in data and b"ange: bytes" in data]
    assert len(reads) == 4
    for name in ("ids.npy", "ids.bin"):
        np.testing.assert_array_equal(Corpus([f"{root}/{name}"], Reading()).ready_tokens().read(offsets), ids[offsets])
    (root / "tokens/tokens-00001.u16").write_bytes(b"\0\0")
    with pytest.raises(tj.UserError, match="truncated"):
        Corpus([f"{root}/tokens"], Reading())


def test_a_missing_bucket_or_right_is_one_message_before_the_first_step(root, relay, corpus, cli):
    words = ("train", *FLAGS, "--data", corpus, "--out")
    assert f"{root.scheme}://absent does not exist" in cli(*words, f"{root.scheme}://absent/run", status=2).err
    assert "does not exist" in cli("generate", root / "nothing", "--prompt", "a", status=2).err
    refusal = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    relay.watch = lambda data: refusal if data.startswith((b"PUT", b"POST")) else None
    said = cli(*words, root, status=2).err
    assert "was refused" in said and "Compiling" not in said


def test_two_hosts_share_only_the_bucket(root, corpus, tmp_path):
    flags = [
        "--data",
        corpus,
        *FLAGS[:-1],
        4,
        "--mesh.fsdp",
        2 if root.scheme == "gs" else 4,
        "--cpu-devices",
        2,
        "--checkpoint-every",
        2,
    ]
    flags += ["--log-every", 1, "--steps", 4, "--num-processes", 2]

    def run_both(out):
        address, processes = f"127.0.0.1:{free_port()}", []
        for number in (0, 1):
            (own := tmp_path / f"host{number}").mkdir(exist_ok=True)
            words = ["train", *flags, "--out", out, "--coordinator", address, "--process-id", number]
            processes.append(start(*words, TMPDIR=str(own), JAX_NUM_CPU_DEVICES="2"))
        return [finish(process) for process in processes]

    run_both(root)
    whole = tj.load(root).params
    assert same_bits(tj.load(copy(root, tmp_path / "copy")).params, whole)
    transfer.remove(RunFolder(root).checkpoint(4))
    assert "Resuming from step 2" in run_both(root)[0]
    assert same_bits(tj.load(root).params, whole)
