"""An output appears whole or not at all, has one writer, and may be a folder that already exists."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FLAGS, byte_model, command, same_bits

import transformer as tj
from transformer.storage import checkpoint, files
from transformer.storage.run_folder import RunFolder

COMMANDS = ["prepare", "export-hf", "export-orbax"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    byte_model(d_model=64, num_layers=1).save(path := tmp_path_factory.mktemp("saved"))
    return path


@pytest.fixture
def words(saved, corpus, tmp_path_factory):
    (lines := tmp_path_factory.mktemp("lines") / "lines.txt").write_text("A cat naps.\n" * 64)
    return {
        "prepare": ["prepare", "--data", corpus],
        "export-hf": ["export", saved],
        "export-orbax": ["export", saved, "--format", "orbax"],
        "embed": ["embed", saved, "--data", lines],
        "train": ["train", "--data", corpus, *FLAGS, "--steps", 2],
    }


@pytest.fixture
def disk(tmp_path):
    """A small, empty disk of its own."""
    (path := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def hidden(folder):
    return [path.name for path in folder.rglob(".*")]


def killed_in(code):
    """Run a writer that dies without tidying up, where it calls `die`."""
    setup = "import os; from pathlib import Path; from transformer.storage import files\n"
    setup += "die = lambda *_: os.kill(os.getpid(), 9)\n"
    assert subprocess.run([sys.executable, "-c", setup + code]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("name", COMMANDS)
def test_out_may_be_the_current_folder(cli, words, saved, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli(*words[name], "--out", ".")
    assert "tokenizer.json" in os.listdir(".") and not hidden(tmp_path)
    assert name == "prepare" or same_bits(tj.load(".").params, tj.load(saved).params)
    assert "not empty" in cli(*words[name], "--out", ".", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("name", [*COMMANDS, "train"])
def test_out_may_be_an_empty_mount_point(cli, words, name, disk):
    (disk / "lost+found").mkdir()
    cli(*words[name], "--out", disk)
    assert (disk / "tokenizer.json").is_file() and (disk / "lost+found").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("free", [0, 8192])
@pytest.mark.parametrize("name", ["prepare", "export-hf", "embed"])
def test_a_full_disk_gives_one_message_and_leaves_nothing(cli, words, name, free, disk):
    (disk / "filler").write_bytes(b"x" * (shutil.disk_usage(disk).free - free))
    out = disk / "new" / "out.npy"
    assert f"{out} could not be written: the disk is full" in cli(*words[name], "--out", out, status=1).err
    assert os.listdir(disk) == ["filler"]
    (disk / "filler").unlink()
    cli(*words[name], "--out", out)


@pytest.mark.slow
@pytest.mark.parametrize("free", [0, 8192])
def test_the_writes_that_orbax_abandons_on_a_full_disk_add_no_traceback(cli, words, free, disk):
    (disk / "filler").write_bytes(b"x" * (shutil.disk_usage(disk).free - free))
    export = [*words["export-orbax"], "--out", disk / "out"]
    done = subprocess.run(command(*export), capture_output=True, text=True)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 1 and "the disk is full" in message
    (disk / "filler").unlink()
    cli(*export)
    assert not hidden(disk)


def test_a_full_disk_is_recognised_in_any_librarys_error(tmp_path):
    with pytest.raises(OSError, match="the disk is full") as caught, files.new_folder(tmp_path / "out"):
        raise ValueError(f"RESOURCE_EXHAUSTED: Failed writing [OS error 28: {os.strerror(errno.ENOSPC)}]")
    assert caught.value.errno == errno.ENOSPC and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "exists"), [("embed", False), *((name, exists) for name in (*COMMANDS, "train") for exists in (0, 1))]
)
def test_a_second_writer_is_refused(cli, words, name, exists, tmp_path):
    out = tmp_path if exists else tmp_path / "out.npy"
    writing, done = threading.Event(), threading.Event()

    def first():
        with files.new_folder(out) as folder:
            (folder / "first").write_text("whole")
            writing.set()
            done.wait()

    (thread := threading.Thread(target=first)).start()
    try:
        assert writing.wait(60)
        assert "Another command is writing" in cli(*words[name], "--out", out, status=2).err
    finally:
        done.set()
        thread.join()
    assert os.listdir(out) == ["first"] and not hidden(tmp_path)


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    out = tmp_path / "vectors.npy"
    with pytest.raises(tj.UserError, match="already exists"), files.new_file(out) as file:
        np.save(file, np.zeros(3))
        out.write_text("theirs")
    assert out.read_text() == "theirs" and not hidden(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("moment", ["beside", "beside, then made", "within", "moving"])
def test_the_next_run_clears_what_a_killed_one_left(cli, words, name, moment, tmp_path):
    out = tmp_path / "out" if moment.startswith("beside") else tmp_path
    end = "Path.rmdir = die" if moment == "moving" else "die()"
    killed_in(f"with files.new_folder(Path({str(out)!r})) as folder:\n (folder / 'half').touch(); {end}")
    assert hidden(tmp_path)
    if moment.endswith("made"):
        out.mkdir()
    cli(*words[name], "--out", out)
    assert not hidden(tmp_path) and not (out / "half").exists()


def test_another_outputs_leftovers_are_not_cleared(cli, words, tmp_path):
    for name in (".out.partial", ".out.v2.partial"):
        (tmp_path / name).mkdir()
    cli(*words["prepare"], "--out", tmp_path / "out")
    assert hidden(tmp_path) == [".out.v2.partial"]


def test_a_run_that_keeps_every_checkpoint_does_not_read_them_all_at_each_save(tmp_path, monkeypatch):
    folder, read = RunFolder(tmp_path), []
    monkeypatch.setattr(checkpoint, "read_manifest", lambda path: read.append(path) or {"val_loss": int(path.name)})
    for step in range(1, 31):
        folder.checkpoint(step).mkdir(parents=True)
        folder.prune(keep=30)
    assert not read
    folder.prune(keep=2)
    assert folder.steps() == [1, 29, 30]


def test_what_a_host_stages_for_a_bucket_is_an_ordinary_checkpoint(tmp_path):
    trees = {"params": {"w": jnp.arange(6, dtype=jnp.bfloat16)}, "state": {"key": jax.random.key(3)}}
    checkpoint._start_on_each_host(tmp_path / "staged", trees)()
    targets = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), trees)
    found = checkpoint.restore(tmp_path / "staged", targets)
    assert same_bits(found["params"], trees["params"]) and found["state"]["key"] == trees["state"]["key"]
