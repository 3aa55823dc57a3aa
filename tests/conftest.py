import gc
import os
import shutil
import tempfile
from pathlib import Path

# Before JAX starts, and inherited by the processes that tests start.
_CACHE = os.environ.setdefault("TRANSFORMER_TEST_CACHE", tempfile.mkdtemp(prefix="transformer-tests-"))
os.environ["TRANSFORMER_CACHE_DIR"] = _CACHE
os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{_CACHE}/compiled"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if not os.environ.get("TRANSFORMER_TEST_GPU"):
    os.environ["JAX_PLATFORMS"] = "cpu"

from jaxtyping import install_import_hook  # noqa: E402

install_import_hook(["transformer", "train"], "shapes.checked")

import jax  # noqa: E402
import pytest  # noqa: E402
from helpers import prose  # noqa: E402
from hypothesis import settings  # noqa: E402

from train.cli import main  # noqa: E402
from transformer.runtime import use_compilation_cache  # noqa: E402

use_compilation_cache()
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="how many times the slow tests kill a trainer")


def pytest_configure(config):
    # Compiling is nearly all of a tiny program's time. Real models, and the processes we start, are optimised.
    is_tiny = not config.option.markexpr.startswith(("parity", "gpu"))
    jax.config.update("jax_disable_most_optimizations", is_tiny)
    # jax 0.10 still has XLA's older CPU code generator, which takes 40% less time. Parity and newer versions of JAX
    # run the usual one.
    if is_tiny and jax.__version_info__ < (0, 11):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    gc.set_threshold(50_000)  # tracing makes objects by the million


def pytest_unconfigure(config):
    if not hasattr(config, "workerinput") and Path(_CACHE).name.startswith("transformer-tests-"):
        shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()  # each holds memory maps, of which a process may have only so many


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "prose.txt"
    path.write_text(prose(700))
    return path


@pytest.fixture
def cli(capsys):
    """Run the command in this process, check its status, and return what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        code = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert code == status, printed.err
        assert printed.err.count("error: ") == (status in (1, 2))
        return printed

    return run


@pytest.fixture
def splits_tiny_steps(monkeypatch):
    """The default mesh is then that of a real model, with filler rows."""
    monkeypatch.setattr("train.devices.layout.BRIEF_STEP", 0)
