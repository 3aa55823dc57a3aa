"""`transformer sweep`, and the picture that it ends in."""

import json
import signal
import subprocess
import threading

import psutil
import pytest
from helpers import FLAGS, command, metrics

from train.tools.curves import plot_runs


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["seed"], "takes a key and different values"),
        (["seed", 1, 1], "takes a key and different values"),
        (["sead", 1, 2], "Did you mean 'seed'"),
        (["steps", 5, "many"], "steps must be a whole number"),
        (["seed", 1, 2, "--seed", 3], "set twice"),
        (["seed", *range(40), "--vary", "steps", *range(1, 40)], "at most 1,000 runs"),
    ],
)
def test_a_mistake_is_named_before_any_run(cli, tmp_path, words, message):
    assert message in cli("sweep", "--out", tmp_path / "out", "--vary", *words, status=2).err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_sweep_stops_resumes_and_outlasts_a_failed_run(corpus, tmp_path):
    words = command("sweep", "--data", corpus, *FLAGS, "--steps", 300, "--out", tmp_path, "--json", "--cpu-devices", 1)
    words += ["--vary", "optimizer.learning-rate", "1e-2", "--vary", "seed", "0", "1"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        for text in ("Run 2 of 2", "Model:"):  # the second is the trainer's, so the sweep is waiting for it
            next(line for line in process.stderr if text in line)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 143
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("Already finished") == 1, done.stderr
    (group,) = json.loads(done.stdout)
    finals = [metrics(tmp_path / f"optimizer.learning_rate=1e-2,seed={seed}")[-1]["val_loss"] for seed in (0, 1)]
    assert group["val_loss"] == pytest.approx(sum(finals) / 2) and (tmp_path / "curves.png").exists()

    (tmp_path / "optimizer.learning_rate=1e-2,seed=2").write_text("in the way")
    done = subprocess.run([*words[:-2], "2", "0"], capture_output=True, text=True)
    assert done.returncode == 2 and "1 of 2 runs failed" in done.stderr and json.loads(done.stdout)[0]["seeds"] == [0]


def test_the_legend_stands_outside_and_tells_groups_apart(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    drawn, curve = [], [{"step": step, "loss": 1 / step} for step in (1, 2)]
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    groups = [{"runs": ["a", "b"], "settings": {"data": "x" * 90, "seed": n}, "curves": [curve] * 2} for n in range(12)]
    plot_runs(groups, tmp_path / "curves.png")
    (figure,) = drawn
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert not any(legend.get_window_extent().overlaps(panel.get_tightbbox()) for panel in figure.axes)
    assert len({text.get_text() for text in legend.texts}) == 12
    assert len({(line.get_color(), line.get_linestyle()) for line in legend.legend_handles}) == 12


@pytest.mark.slow
def test_a_killed_sweep_ends_its_trainer(corpus, tmp_path):
    words = command("sweep", "--data", corpus, *FLAGS, "--steps", 10**6, "--vary", "seed", 0, "--out", tmp_path)
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as sweep:
        next(line for line in sweep.stderr if "Compiling" in line)
        (trainer,) = psutil.Process(sweep.pid).children()
        sweep.kill()
        watchdog = threading.Timer(120, trainer.kill)
        watchdog.start()
        sweep.stderr.read()  # it ends with the last process that can write to it
        assert not watchdog.finished.is_set() and watchdog.is_alive()
        watchdog.cancel()
