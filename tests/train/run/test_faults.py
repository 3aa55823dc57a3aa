"""Faults injected into real processes. Each run must end with the bits of one that met no fault."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from helpers import FLAGS, close, command, losses, metrics, same_bits

import transformer as tj

pytestmark = pytest.mark.slow
STEPS = 200


class Job:
    def __init__(self, corpus, out, *more):
        self.out, self.processes = out, []
        self.words = [
            "train",
            "--data",
            corpus,
            "--out",
            out,
            *FLAGS,
            "--model.dropout",
            0.1,
            "--steps",
            STEPS,
            "--cpu-devices",
            2,
        ]
        self.words += ["--log-every", 5, "--eval-every", 100, "--checkpoint-every", 10, *more]

    def start(self, *more, prefix=(), env=None):
        words = [*prefix, *command(*self.words, *more)]
        self.processes.append(
            subprocess.Popen(
                words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})
            )
        )
        return self.processes[-1]

    def finish(self, process=None, status=0):
        process = process or self.start()
        messages = process.communicate(timeout=240)[1]
        assert process.returncode == status and "Traceback" not in messages, messages
        return messages

    def steps(self):
        return sorted(int(path.name) for path in self.out.glob("checkpoints/*") if path.name.isdecimal())

    def reach(self, step, process):
        deadline = time.monotonic() + 120
        while max(self.steps(), default=0) < step:
            assert process.poll() is None and time.monotonic() < deadline, process.communicate(timeout=1)[1]
            time.sleep(0.01)
        return process

    def stop_after(self, step):
        process = self.reach(step, self.start())
        process.terminate()
        return self.finish(process, 128 + signal.SIGTERM)

    def matches(self, other):
        return same_bits(tj.load(self.out).params, tj.load(other.out).params) and losses(metrics(self.out)) == losses(
            metrics(other.out)
        )


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    job = Job(corpus, tmp_path_factory.mktemp("unbroken"))
    job.finish()
    return job


@pytest.fixture
def job(corpus, tmp_path):
    job = Job(corpus, tmp_path / "run")
    yield job
    for process in job.processes:
        process.kill()
        process.wait()


def test_kills_at_random_moments_lose_nothing(job, unbroken, request):
    rng, left = random.Random(0), request.config.getoption("--kills")
    while left:
        reached, process = max(job.steps(), default=0), job.start()
        if rng.random() < 0.2:  # while it starts up or resumes
            time.sleep(rng.uniform(0, 4))
        else:  # saves are so frequent that most moments fall in one
            job.reach(reached + 10, process)
            time.sleep(rng.uniform(0, 0.4))
        process.kill()
        process.communicate()
        left -= process.returncode == -signal.SIGKILL
        if not left or max(job.steps(), default=0) > STEPS - 50:
            assert "damaged" not in job.finish() and job.matches(unbroken)
            assert not list(job.out.glob("checkpoints/.*"))
            shutil.rmtree(job.out)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_then_exits(job, unbroken, number):
    process = job.reach(20, job.start("--checkpoint-every", 20))
    process.send_signal(number)
    messages, stopped = job.finish(process, 128 + number), job.steps()[-1]
    assert f"Stopped at step {stopped}." in messages and metrics(job.out)[-1]["step"] <= stopped < STEPS
    assert f"Resuming from step {stopped}." in job.finish() and job.matches(unbroken)


def test_damaged_checkpoints_are_set_aside(job, unbroken):
    job.words += ["--keep-checkpoints", 9]
    job.stop_after(50)
    *_, sound, a, b, c = job.steps()
    flipped, cut, deleted = (
        max((p for p in (job.out / "checkpoints" / str(n)).rglob("*") if p.is_file()), key=os.path.getsize)
        for n in (a, b, c)
    )
    data = flipped.read_bytes()
    flipped.write_bytes(data[:99] + bytes([data[99] ^ 4]) + data[100:])
    os.truncate(cut, 10)
    deleted.unlink()
    with (job.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5')
    messages = job.finish()
    assert messages.count("is damaged") == 3 and f"Resuming from step {sound}." in messages
    assert len(list(job.out.glob("checkpoints/*.damaged"))) == 3 and job.matches(unbroken)


def test_a_file_size_limit_gives_one_message_and_loses_nothing(job, unbroken):
    job.stop_after(20)
    before = job.steps()
    limit = "import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    limit += "; os.execv(sys.argv[1], sys.argv[1:])"
    messages = job.finish(job.start(prefix=[sys.executable, "-c", limit]), status=1)
    assert messages.count("error: ") == 1 and "disk is full" in messages and job.steps() == before
    job.finish()
    assert job.matches(unbroken)


def test_a_full_disk_gives_one_message_and_loses_nothing(job, unbroken):
    job.out.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", job.out], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        job.stop_after(20)
        before = job.steps()
        (job.out / "filler").write_bytes(b"x" * (shutil.disk_usage(job.out).free - 40_000))
        messages = job.finish(job.start(), status=1)
        assert messages.count("error: ") == 1 and "No space left" in messages and job.steps() == before
        (job.out / "filler").unlink()
        job.finish()
        assert job.matches(unbroken)
    finally:
        subprocess.run(["umount", "--lazy", job.out], check=True)


def test_readers_work_beside_a_trainer_and_a_second_trainer_is_refused(job, corpus, cli):
    job.words += ["--steps", 10**6, "--keep-checkpoints", 2]
    first = job.reach(10, job.start())
    assert "Another trainer" in job.finish(job.start(), status=2)
    for _ in range(5):
        assert cli("generate", job.out, "--prompt", "The", "--max-new-tokens", 3).out.startswith("The")
    assert "perplexity" in cli("eval", job.out, "--data", corpus).out and first.poll() is None


def test_a_damaged_or_unwritable_compilation_cache_costs_only_time(job, unbroken, tmp_path):
    cache = tmp_path / "compiled"
    process = job.reach(20, job.start(env={"JAX_COMPILATION_CACHE_DIR": str(cache)}))
    process.terminate()
    job.finish(process, 128 + signal.SIGTERM)
    entries = list(cache.glob("*-cache"))
    assert entries
    for entry in entries:
        data = bytearray(entry.read_bytes())
        data[len(data) // 2] ^= 1
        entry.write_bytes(data)
    process = job.reach(job.steps()[-1] + 20, job.start(env={"JAX_COMPILATION_CACHE_DIR": str(cache)}))
    process.terminate()
    job.finish(process, 128 + signal.SIGTERM)
    job.finish(job.start(env={"JAX_COMPILATION_CACHE_DIR": str(entries[0] / "below a file")}))
    assert job.matches(unbroken)


def pair(job, second=(), env=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = ["--coordinator", address, "--num-processes", 2, "--cpu-devices", 1, "--mesh.fsdp", 2]
    return job.start(*shared, "--process-id", 0), job.start(*shared, "--process-id", 1, *second, env=env)


def test_two_processes_match_one_through_a_preemption_and_a_kill(job, corpus, tmp_path):
    gentle = ["--optimizer.name", "adamw", "--optimizer.learning-rate", 1e-3]
    alone = Job(corpus, tmp_path / "alone", *gentle)
    alone.finish()
    job.words += gentle
    job.stop_after(10)

    leader, other = pair(job)
    job.reach(job.steps()[-1] + 10, leader)
    other.terminate()
    messages = [job.finish(process, 128 + signal.SIGTERM) for process in (leader, other)]
    assert f"Stopped at step {job.steps()[-1]}." in messages[0] and "Model:" not in messages[1]

    leader, other = pair(job)
    job.reach(job.steps()[-1] + 10, leader)
    other.kill()
    leader.communicate(timeout=90)
    assert leader.returncode != 0

    processes = pair(job)
    job.reach(job.steps()[-1] + 10, processes[0]).terminate()
    for process in processes:
        job.finish(process, 128 + signal.SIGTERM)
    job.finish()
    close(*([(row["step"] / 1e3, row["loss"]) for row in metrics(each.out)] for each in (job, alone)), 1e-4)


def test_two_processes_finish_a_run_and_need_one_folder(job, tmp_path):
    job.words += ["--steps", 20]
    for process in pair(job, second=["--out", tmp_path / "elsewhere"]):
        assert "mount that all hosts share" in job.finish(process, status=2)
    for process in pair(job):
        assert "share no compilation cache" not in job.finish(process)
    assert job.steps()[-1] == 20 and tj.load(job.out).generate("The", max_new_tokens=2)


def test_two_processes_use_the_compilation_cache_only_if_they_share_it(job, tmp_path):
    job.words += ["--steps", 20]
    leader, other = pair(job, env={"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "other")})
    assert "share no compilation cache" in job.finish(leader)
    job.finish(other)
