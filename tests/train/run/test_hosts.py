"""Two real processes on 127.0.0.1, of which one meets an error."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import FLAGS, losses, metrics, same_bits
from servers import free_port

import transformer as tj
from train.devices import failures
from transformer.storage import checkpoint
from transformer.storage.run_folder import RunFolder

slow = pytest.mark.slow
# The real waits would add half a minute to each test.
HURRY = """
from train.devices import failures
failures.AGREE_SECONDS, failures.HANDLE_SECONDS, failures.LEADER_SECONDS = 4, 3, 2
"""
COMMAND = """
import sys
from train.cli import program
sys.exit(program())
"""
SCRIPT = """
import resource, sys, threading
import jax, numpy as np
from helpers import recipe
from train import fit
from transformer.storage import checkpoint

address, number, corpus, out = sys.argv[1], int(sys.argv[2]), *sys.argv[3:]
jax.distributed.initialize(address, 2, number, coordinator_bind_address=address, cluster_detection_method="deactivate")
chosen = recipe(corpus, out=out, steps=8, checkpoint_every=2, keep_checkpoints=9, cpu_devices=1, mesh=dict(fsdp=2))

def throw(error):
    raise error

def at(step, process, action):
    return lambda row: action() if row["step"] == step and process in (number, "all") else None

def batches(step):
    return dict(x=np.full((2, 4), step, np.float32))

def loss(params, batch, config, key):
    return ((params["embed"]["tokens"].sum() - batch["x"]) ** 2).mean()

def attempt(**options):
    try:
        print("returned at step", fit(chosen, **options).step)
    except BaseException as error:
        print("caught", repr(error))
        raise
"""


def test_the_private_key_value_store_is_where_it_was():
    from jaxlib._jax import DistributedRuntimeClient

    assert failures.coordinator() == (None, 0, 1)
    assert {"key_value_set", "key_value_try_get", "key_value_increment"} <= set(dir(DistributedRuntimeClient))


def run_both(code, words):
    """Each process's status, output and messages. A job that hangs does so for five minutes, or for ever."""
    address = f"127.0.0.1:{free_port()}"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    processes = [
        subprocess.Popen(
            [sys.executable, "-P", "-c", code, *map(str, words(address, number))],
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for number in (0, 1)
    ]
    try:
        printed = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [subprocess.CompletedProcess((), p.returncode, *text) for p, text in zip(processes, printed, strict=True)]


def run_script(body, corpus, out):
    return run_both(HURRY + SCRIPT + body, lambda address, number: [address, number, corpus, out])


def assert_all_name(ended, process, cause):
    for each in ended:
        assert each.returncode == 1, each.stderr
        assert re.search(f"Process {process} failed: .*{re.escape(cause)}", each.stderr), each.stderr


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    for each in run_script("attempt()", corpus, out):
        assert each.returncode == 0, each.stderr
    return out


def assert_same_run(out, unbroken):
    assert same_bits(tj.load(out).params, tj.load(unbroken).params)
    assert losses(metrics(out)) == losses(metrics(unbroken))


@slow
@pytest.mark.parametrize(
    ("process", "flag", "value", "cause", "prelude"),
    [
        (1, "--val-data", "absent.txt", "absent.txt", ""),
        (1, "--", "absent.toml", "absent.toml", HURRY),
        (1, "--parts", "absent.py", "absent.py", HURRY),  # the other waits for this one's backend to start
        (0, "--mesh.fsdp", 3, "but there are 2", HURRY),
    ],
    ids=["data", "recipe", "parts", "leader's flag"],
)
def test_the_command_ends_everywhere_before_the_first_step(corpus, tmp_path, process, flag, value, cause, prelude):
    def words(address, number):
        joining = ["--coordinator", address, "--num-processes", 2, "--process-id", number, "--cpu-devices", 1]
        mistake = [flag, value] if number == process else []
        return ["train", "--data", corpus, "--out", tmp_path, *FLAGS, *joining, *mistake]

    ended = run_both(prelude + COMMAND, words)
    assert_all_name(ended, process, cause)
    assert not any("Traceback" in each.stderr for each in ended)


FAULTS = {
    "leader's callback": (0, "attempt(on_metrics=at(4, 0, lambda: 1 / 0))", "ZeroDivisionError"),
    "exit in a callback": (1, "attempt(on_metrics=at(3, 1, lambda: sys.exit(0)))", "SystemExit"),
    "part of a save": (
        1,
        "attempt(on_metrics=at(5, 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))))",
        "the disk is full",
    ),
    "leader's part of a save": (
        0,
        "seal = checkpoint._seal\n"
        "checkpoint._seal = lambda *args: throw(EOFError()) if args[1]['step'] == 4 else seal(*args)\n"
        "attempt()",
        "EOFError",
    ),
    "beside a save that hangs": (
        0,
        "seal = checkpoint._seal\n"
        "checkpoint._seal = lambda *args: threading.Event().wait() if args[1]['step'] == 4 else seal(*args)\n"
        "attempt(on_metrics=at(5, 0, lambda: {}['absent']))",
        "KeyError",
    ),
}


@slow
@pytest.mark.parametrize(("process", "body", "cause"), FAULTS.values(), ids=FAULTS)
def test_fit_raises_the_job_ends_and_a_restart_resumes(corpus, tmp_path, unbroken, process, body, cause):
    ended = run_script(body, corpus, tmp_path)
    assert_all_name(ended, process, cause)
    assert cause in ended[process].stdout.partition("caught")[2]
    folder = RunFolder(tmp_path)
    assert folder.steps() in ([2], [2, 4])
    for step in folder.steps():
        checkpoint.verify(folder.checkpoint(step))
    last = folder.steps()[-1]
    leader, other = run_script("attempt()", corpus, tmp_path)
    assert leader.returncode == other.returncode == 0 and f"Resuming from step {last}." in leader.stderr
    assert_same_run(tmp_path, unbroken)


BATCHES = {
    "while the other is in Python": (
        "batches(step) if step < 3 else throw(KeyboardInterrupt()) if number else threading.Event().wait()",
        "KeyboardInterrupt",
    ),
    # The leader too leaves `fit`, but has begun a step that can never finish.
    "on both at different steps": ("open('absent') if step == 4 - number else batches(step)", "FileNotFoundError"),
}


@slow
@pytest.mark.parametrize(("batch", "cause"), BATCHES.values(), ids=BATCHES)
def test_an_error_in_a_batch_ends_the_job_even_if_the_script_goes_on(corpus, tmp_path, batch, cause):
    body = f"""
chosen = chosen.replace(log_every=100, checkpoint_every=100)
try:
    attempt(loss=loss, batches=lambda step: {batch})
finally:
    threading.Event().wait()
"""
    ended = run_script(body, corpus, tmp_path)
    assert_all_name(ended, "[01]", cause)
    assert f"caught {cause}" in ended[1].stdout


@slow
def test_processes_that_stay_in_step_go_on(corpus, tmp_path, unbroken):
    body = """
failures.AGREE_SECONDS = 60  # a busy machine must not split them
import contextlib
with contextlib.suppress(ZeroDivisionError):
    attempt(on_metrics=at(3, "all", lambda: 1 / 0))
attempt(on_metrics=at(5, 1, lambda: throw(KeyboardInterrupt())))
attempt()
"""
    for each in run_script(body, corpus, tmp_path):
        assert each.returncode == 0 and "error: " not in each.stderr, each.stderr
        assert each.stdout.splitlines()[-2:] == ["returned at step 5", "returned at step 8"]
        assert "caught ZeroDivisionError" in each.stdout
    assert_same_run(tmp_path, unbroken)
