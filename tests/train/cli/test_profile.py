"""`transformer profile`, beside plain `python` on the same script."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import command

PLAIN = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
PLAIN["JAX_PLATFORMS"] = "cpu"
STEP = """
import jax, numpy as np
@jax.jit
def step(x): return x + 1
for length in (2, 3): step(np.ones(length))
"""
SURROUNDINGS = """
import atexit, os, signal, sys
print(sys.argv, __name__, __file__, sys.path, sorted(os.environ.items()), sys.stdin.read(), "jax" in sys.modules)
print(signal.getsignal(signal.SIGINT), getattr(sys.modules.get("sitecustomize"), "OWN", None))
atexit.register(print, "at exit")
"""


def both(folder, *words, env=PLAIN):
    options = dict(cwd=folder, env=env, input="typed", capture_output=True, text=True, timeout=300)
    starts = [sys.executable], command("profile", "--json", "report.json")
    plain, profiled = (subprocess.run([*start, *words], **options) for start in starts)
    assert (profiled.stdout, profiled.returncode) == (plain.stdout, plain.returncode)
    assert profiled.stderr.startswith(plain.stderr)
    return plain, json.loads((folder / "report.json").read_text())


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text(SURROUNDINGS + "sys.exit(3)")
    plain, report = both(tmp_path, "train.py", "--batch_size", "--JSON=a", "--", "--help", "-m")
    assert plain.returncode == 3 and "typed" in plain.stdout and report["functions"] == []


@pytest.mark.slow
def test_a_script_keeps_its_flags_its_modules_and_its_traceback(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("OWN = 1")
    (tmp_path / "transformer.py").write_text(STEP)
    for name in ("train", "statistics"):
        (tmp_path / f"{name}.py").write_text("OWN = 2")
    (tmp_path / "main.py").write_text(
        SURROUNDINGS
        + "os.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=3'\n"
        + "import transformer, train, statistics, jax\n"
        + "print(train.OWN, statistics.OWN, jax.devices(), jax.config.jax_compilation_cache_dir)\n"
        + "atexit.register(transformer.step, 1)\n"
        + "raise KeyError('mine')"
    )
    path = os.pathsep.join(filter(None, [str(site), PLAIN.get("PYTHONPATH")]))
    plain, report = both(tmp_path, "main.py", env=PLAIN | {"PYTHONPATH": path})
    assert "id=2" in plain.stdout and plain.stderr.endswith("KeyError: 'mine'\n")
    (row,) = report["functions"]
    assert (row["name"], Path(row["file"]).name, row["line"], row["compiles"]) == ("step", "transformer.py", 3, 3)
    assert "float32[2] to float32[3]" in row["causes"][0]


@pytest.mark.slow
def test_a_module_that_uses_this_library_and_skips_its_clean_up(tmp_path):
    (tmp_path / "mine.py").write_text(
        f"import os, transformer as tj\nwith tj.compile_report() as report: exec({STEP!r})\nos._exit(report.compiles)"
    )
    plain, report = both(tmp_path, "-m", "mine")
    assert plain.returncode == report["compiles"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "status"), [(1, 1), (2, 0)])
def test_max_compiles(tmp_path, cli, limit, status):
    (script := tmp_path / "mine.py").write_text(STEP)
    printed = cli("profile", "--max-compiles", limit, "--html", tmp_path / "page.html", script, status=status)
    assert "The shape of `x`" in printed.err and "The shape of `x`" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_reaches_the_script_once(tmp_path, send):
    waits = "import time\ntry: print(flush=True); time.sleep(99)\nfinally: time.sleep(1); print('cleaned up')"
    (script := tmp_path / "mine.py").write_text(STEP + waits)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    heed = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command("profile", script), start_new_session=True, preexec_fn=heed, **pipes) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (out, process.returncode) == ("cleaned up\n", 130) and "KeyboardInterrupt" in err and "2 compilations" in err


@pytest.mark.slow
def test_the_script_ends_when_the_command_is_killed(tmp_path):
    (script := tmp_path / "mine.py").write_text("import time; time.sleep(1); print(flush=True); time.sleep(99)")
    with subprocess.Popen(command("profile", script), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert psutil.Process(process.pid).children()
        process.kill()
        process.communicate(timeout=30)  # the pipe closes only once the script has ended


def test_mistakes_are_refused_before_the_script_runs(tmp_path, cli):
    (script := tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    out = tmp_path / "out"
    assert "Name the script" in cli("profile", status=2).err
    assert "no script" in cli("profile", tmp_path / "absent.py", status=2).err
    assert "already exists" in cli("profile", "--html", script, script, status=2).err
    assert "same file" in cli("profile", "--html", out, "--json", out, script, status=2).err
    assert "cannot be written" in cli("profile", "--json", script / "a.json", script, status=2).err
    assert "whole number" in cli("profile", "--max-compiles", -1, script, status=2).err
    assert f"transformer profile {script}" in cli("bench", "compile", script, status=2).err
    assert not (tmp_path / "ran").exists()
