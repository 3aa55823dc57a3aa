"""Process set-up. All of it is opt-in: importing the library changes no JAX setting."""

import ctypes
import functools
import importlib.util
import math
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from etils import epath

from transformer.caches import cache_folder, trim_cache
from transformer.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# What multiplies matrices on a CPU, by the compiler options that ask for it. XLA's default is YNNPACK.
NO_YNNPACK = {"xla_cpu_experimental_ynn_fusion_type": ""}
CPU_LIBRARIES: dict[str, dict[str, Any]] = {
    "YNNPACK": {},
    "Eigen": NO_YNNPACK,
    "oneDNN": NO_YNNPACK | {"xla_cpu_experimental_onednn_custom_call": True, "xla_cpu_use_onednn": True},
}
KEEP_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}  # jax 0.10 would drop them before it fuses
NEWEST_CHECKED = (0, 12, 2)  # the newest version of JAX that is known to take all these options
TINY_MODEL = 2**18  # parameters; below this, compiling takes a good share of a CPU run
GLIBC_OPTIONS = {-8: 1, -4: 0, -1: -1}  # M_ARENA_MAX, M_MMAP_MAX, M_TRIM_THRESHOLD
PEER_TIMEOUT = 30  # seconds of silence after which another process counts as dead
CACHE_SCHEME = "file://"  # JAX takes it for a local folder
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):  # no such file, or "max"
        return cores


def _processor_facts() -> dict[str, str]:
    """Empty except on Linux."""
    try:
        return dict(re.findall(r"^(\w[\w ]*\w)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    except OSError:
        return {}


def processor_name() -> str:
    """Its model's name. A virtual machine may hide the generation there, so Linux's numbers for it follow."""
    try:
        return "{model name} (family {cpu family}, model {model})".format_map(_processor_facts())
    except KeyError:
        return platform.processor() or platform.machine()


def processor_has(flag: str) -> bool:
    return flag in _processor_facts().get("flags", "").split()


def has_started() -> bool:
    """JAX has no public way to ask this without starting."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def set_cpu_devices(count: int | None = None) -> bool:
    """Split the CPU into devices: by default one per core, unless JAX was told a number. False if too late."""
    told = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if count is None and told:
        return True
    try:
        jax.config.update("jax_num_cpu_devices", count or usable_cores())
    except RuntimeError:
        return len(jax.local_devices(backend="cpu")) == (count or usable_cores())
    return True


def use_all_cores() -> None:
    """Give JAX one CPU device for each core, so that a batch can be split between them.

    Call it before JAX computes anything. After that it changes nothing, and warns.

    Example:
        >>> import transformer as tj
        >>> tj.use_all_cores()  # doctest: +SKIP
    """
    if not set_cpu_devices():
        warnings.warn("JAX has already started, so use_all_cores() did nothing. Call it first.", stacklevel=2)


def keep_freed_memory() -> None:
    """Stop glibc from unmapping a large step's scratch space, which the next step would fault in again.

    That takes one heap for all threads, which slows small steps and would not suit many cores or an
    accelerator's host. It works only before JAX has started its threads.
    """
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and usable_cores() <= 4 and not accelerated:
        for option, value in GLIBC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


class _CachePath(type(Path())):  # type: ignore[misc]
    """JAX writes zstd, where it has that, without a checksum, and so would run a damaged entry. Its zlib has one."""

    def write_bytes(self, data: bytes) -> int:
        if data.startswith(ZSTD_MAGIC) and self.name.endswith("-cache"):
            data = zstd.compress(zstd.decompress(data), options={zstd.CompressionParameter.checksum_flag: True})
        return super().write_bytes(data)

    def glob(self, pattern: str) -> Iterator[epath.Path]:
        """Under a size limit, jax 0.10 measures the entries in epath's way."""
        return epath.Path(self).glob(pattern)


class _CacheUrl:
    """JAX opens its cache through epath, which lets us choose the class for a scheme."""

    def __new__(cls, url: str) -> Any:
        return _CachePath(url.removeprefix(CACHE_SCHEME))


def use_compilation_cache() -> None:
    """Keep compiled programs on disk, unless JAX's own settings say otherwise."""
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    folder = jax.config.values["jax_compilation_cache_dir"]
    if folder is None:
        folder = str(cache_folder() / "compiled")
        trim_cache("compiled")
    if folder and "://" not in folder:
        epath.register_path_cls(CACHE_SCHEME)(_CacheUrl)
        jax.config.update("jax_compilation_cache_dir", CACHE_SCHEME + folder)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def usual_library(devices: int) -> str:
    """YNNPACK suits one device with all the cores, and on AMD slows whole batches on a device for each core."""
    return "YNNPACK" if devices == 1 else "Eigen"


@functools.cache
def batch_options(device_platform: str, library: str = "Eigen") -> dict[str, Any]:
    """Compiler options for whole batches. They are experimental, so a version that lacks them gets none."""
    if device_platform != "cpu":
        return {}
    options = KEEP_BARRIERS | CPU_LIBRARIES[library]
    if jax.__version_info__ <= NEWEST_CHECKED:  # only a compilation can tell whether a later version has them
        return options
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def step_options(device_platform: str, devices: int, cpu_library: str | None = None) -> dict[str, Any]:
    """Compiler options for a training step. A flag in XLA_FLAGS has the last word."""
    if device_platform != "gpu":
        return batch_options(device_platform, cpu_library or usual_library(devices))
    # As NVIDIA sets them for its language models: cuBLAS for products, and collectives beside the arithmetic.
    options = {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_enable_latency_hiding_scheduler": devices > 1,
        "xla_gpu_dot_merger_threshold_mb": 0,  # joining q, k and v would copy all three, forward and backward
    }
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def quick_options(device_platform: str, parameters: int, level: int) -> dict[str, Any]:
    """Less work for LLVM on a tiny model: level 1 runs as fast, and level 0 suits what runs only briefly."""
    if device_platform != "cpu" or parameters >= TINY_MODEL:
        return {}
    skips_mlir = level == 0 and jax.__version_info__ < (0, 11)  # that halves what is left, in the versions that can
    return {"xla_backend_optimization_level": level} | ({"xla_cpu_use_fusion_emitters": False} if skips_mlir else {})


def _alone_on_its_node() -> bool:
    tasks, nodes = os.environ.get("SLURM_NTASKS"), os.environ.get("SLURM_STEP_NUM_NODES")
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ:
        return os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    return tasks is not None and tasks == nodes


def join_processes(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Join a multi-process job: at `coordinator`, or else the Cloud TPU or Slurm cluster that JAX detects."""
    settings: dict[str, Any] = {}
    if (coordinator, num_processes, process_id) != (None, None, None):
        if coordinator is None or num_processes is None or process_id is None:
            raise UserError("--coordinator, --num-processes and --process-id go together. Give all three.")
        host, _, port = coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 <= process_id < num_processes:
            raise UserError("Give --coordinator HOST:PORT, and a --process-id from 0 to --num-processes minus 1.")
        settings = dict(coordinator_address=coordinator, num_processes=num_processes, process_id=process_id)
        settings["cluster_detection_method"] = "deactivate"
        if host in ("127.0.0.1", "localhost", "[::1]"):  # JAX would listen on every interface
            settings["coordinator_bind_address"] = coordinator
    elif _alone_on_its_node() and not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        settings["local_device_ids"] = []  # all of them, where JAX would give each task one GPU
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=PEER_TIMEOUT, **settings)
    except ValueError as error:
        raise UserError(
            f"No cluster was found ({error}). Give --coordinator, --num-processes and --process-id."
        ) from None
