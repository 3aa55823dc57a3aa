"""Accelerators that are described but absent, so that their real compilers can run on any machine."""

import ctypes
import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass, field
from typing import Any

import jax

from transformer.errors import UserError
from transformer.kernels import cudnn_calls

GIB = 2**30
FLAT = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
CUBES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8"}
CUBES |= {256: "4x8x8", 512: "8x8x8", 1024: "8x8x16", 2048: "8x16x16", 4096: "16x16x16"}
DEVICELESS = "xla_gpu_cudnn_deviceless_compilation_mode"
GPUS_PER_HOST, MOST_GPUS = 8, 4096
GPU_SHARE = 0.75  # of a card's memory, which JAX takes unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise


@dataclass(frozen=True)
class Tpu:
    cores: int  # what the number in a slice's name counts for each chip
    shapes: dict[int, str]  # by chips
    gib: float  # usable, on a chip
    hertz: float


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int  # of its compute capability
    cores: int
    bytes: int
    bytes_per_second: float
    ghz: float
    cache_mib: int
    shared_kib: int
    float32_flops: float  # a second
    link_bytes_per_second: float  # NVLink, one way


TPUS = {
    "v4": Tpu(2, CUBES, 30.75, 1.05e9),
    "v5e": Tpu(1, FLAT, 15.75, 1.5e9),
    "v5p": Tpu(2, CUBES, 95, 1.75e9),
    "v6e": Tpu(1, FLAT, 31.25, 1.75e9),
}
GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 85_050_000_000, 2.039e12, 1.41, 40, 164, 19.5e12, 300e9),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 132, 84_929_347_584, 3.352e12, 1.98, 50, 228, 67e12, 450e9),
    "h200": Gpu("NVIDIA H200", 9, 132, 150_000_000_000, 4.8e12, 1.98, 50, 228, 67e12, 450e9),
}


@dataclass(frozen=True)
class Target:
    devices: list[Any]
    bytes: int  # usable, on each
    hertz: float | None = None  # of a TPU, whose compiler estimates cycles
    compiler_options: dict[str, Any] = field(default_factory=dict)
    remark: str | None = None
    gpu: Gpu | None = None


def open_target(target: str) -> Target:
    """A name such as "v5e-8" or "h100-8". It needs no accelerator and no network, and must come before JAX starts."""
    name, _, number = target.lower().partition("-")
    count = int(number) if number.isdecimal() else 0
    if name in TPUS:
        return _tpus(name, count)
    if name in GPUS:
        return _gpus(name, count)
    raise UserError(f"Unknown target {target!r}. Give one of {', '.join(TPUS | GPUS)} with a count, as in h100-8.")


def _tpus(name: str, count: int) -> Target:
    tpu = TPUS[name]
    shapes = {chips * tpu.cores: shape for chips, shape in tpu.shapes.items()}
    if count not in shapes:
        raise UserError(f"There is no such {name} slice. Choose from: {', '.join(f'{name}-{n}' for n in shapes)}.")
    if importlib.util.find_spec("libtpu") is None:
        raise UserError("This target needs the TPU compiler. In the project's folder, run: pip install '.[tpu]'")
    # Without these, libtpu asks a cloud metadata server for its settings.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v5litepod-8", TPU_WORKER_HOSTNAMES="localhost")
    os.environ.update(TPU_WORKER_ID="0", TPU_LOG_DIR="disabled", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    jax.config.update("jax_platforms", "cpu")
    from jax.experimental import topologies

    options: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if count == 1 else {}
    if tpu.shapes is CUBES:
        options["chip_config_name"] = "megacore"
    devices = topologies.get_topology_desc(f"{name}:{shapes[count]}", "tpu", **options).devices
    return Target(devices, int(tpu.gib * GIB), tpu.hertz)


def _gpus(name: str, count: int) -> Target:
    if not 1 <= count <= MOST_GPUS or (count > GPUS_PER_HOST and count % GPUS_PER_HOST):
        raise UserError(f"Give {name} a count of 1 to {GPUS_PER_HOST}, or a multiple of that up to {MOST_GPUS}.")
    if not any(_version(f"jax-cuda{major}-plugin") for major in (12, 13)):
        raise UserError("This target needs the GPU compiler. In the project's directory, run: pip install '.[cuda]'")
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")  # the check asks for a card
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # loads the plugin
    from jax.experimental import topologies

    gpu, layout = GPUS[name], f"1x{max(1, count // GPUS_PER_HOST)}x{min(count, GPUS_PER_HOST)}"
    devices = topologies.get_topology_desc(name, "cuda", target_config=_describe(gpu), topology=layout).devices
    usable = int(gpu.bytes * float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", GPU_SHARE)))
    if (obstacle := _why_not_cudnn()) is not None:
        remark = f"cuDNN built no plans, so its workspace is not counted: {obstacle}."
        return Target(devices, usable, remark=remark, gpu=gpu)
    return Target(devices, usable, compiler_options={DEVICELESS: "CUDNN_DEVICELESS_COMPILATION_AUTO"}, gpu=gpu)


def _why_not_cudnn() -> str | None:
    """What keeps cuDNN from building its plans for an absent card, or None."""
    if jax.__version_info__ < (0, 12):
        return "that takes jax 0.12, and so Python 3.12"
    if cudnn_calls.version() >= (9, 29):
        return "cuDNN 9.29 needs a card for that, and 9.23 does not"
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "that takes NVIDIA's libcuda.so.1 on the library path"
    return None


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _describe(gpu: Gpu) -> str:
    """A card as XLA's GpuTargetConfigProto."""
    major, minor, patch = cudnn_calls.version()
    features = "feature_extension: ACCELERATED_FEATURES" if gpu.major >= 9 else ""
    return f"""
        gpu_device_info {{
          name: "{gpu.name}" cuda_compute_capability {{ major: {gpu.major} {features} }}
          core_count: {gpu.cores} fpus_per_core: {128 if gpu.major >= 9 else 64} clock_rate_ghz: {gpu.ghz}
          device_memory_size: {gpu.bytes} memory_bandwidth: {int(gpu.bytes_per_second)}
          l2_cache_size: {gpu.cache_mib * 2**20} shared_memory_per_core: {gpu.shared_kib * 1024}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          driver_version: "13.0.0" runtime_version: "12.9.0" dnn_version: "{major}.{minor}.{patch}"
        }}
        platform_name: "CUDA" device_description_str: "{gpu.name}"
        dnn_version_info {{ major: {major} minor: {minor} }} runtime_version {{ major: 12 minor: 9 }}
    """
