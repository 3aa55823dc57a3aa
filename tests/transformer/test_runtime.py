"""What the process set-up relies on in JAX and NumPy."""

import os
import platform

import pytest
from helpers import python

from transformer.kernels import unsigned

# As on Python 3.14, where JAX finds zstd in the standard library.
WITH_ZSTD = """
import sys, types
if sys.version_info < (3, 14):
    from backports import zstd
    sys.modules["compression"] = types.SimpleNamespace(zstd=zstd)
"""
DAMAGE = """
import os
from pathlib import Path
import jax, jax.extend, numpy as np
from transformer import runtime

assert not runtime.has_started()
runtime.use_compilation_cache()
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))

def is_hit():
    jax.clear_caches()
    hits.clear()
    assert jax.jit(lambda x: x + 1)(np.int32(1)).item() == 2
    return any(hits)

assert not is_hit() and is_hit() and runtime.has_started()
folder = Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
(entry,) = folder.glob("*-cache")
data = bytearray(entry.read_bytes())
assert data.startswith(runtime.ZSTD_MAGIC) and data[4] & 4, "the frame's header announces no checksum"
data[len(data) // 2] ^= 1
entry.write_bytes(data)
assert not is_hit()

options = jax.extend.backend.get_compile_options(1, 1)
assert Path(options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir).parent == folder
"""


@pytest.mark.parametrize("max_size", [-1, 10**9])
def test_a_damaged_program_in_the_cache_is_not_run(tmp_path, max_size):
    """It also fails if the private call in `has_started` moves."""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_COMPILATION_CACHE_MAX_SIZE": str(max_size)}
    python(WITH_ZSTD + DAMAGE, env=os.environ | settings)


@pytest.mark.skipif(platform.system() != "Linux", reason="only Linux lists the processor's flags")
def test_vnni_is_found_where_numpy_finds_it():
    from numpy._core._multiarray_umath import __cpu_features__

    assert __cpu_features__.get("AVX512VNNI", False) == unsigned.HAS_VNNI
