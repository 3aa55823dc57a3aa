"""What kind of chip a program will run on. A mesh may describe chips that are not here."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh
from jaxtyping import Array

# The compute capability of NVIDIA cards that can be described while absent, by a word of their name.
DESCRIBED_GPUS = {"A100": "8.0", "H100": "9.0", "H200": "9.0"}
AMD_WITHOUT_BFLOAT16 = ("gfx8", "gfx900", "gfx906", "gfx10")


@dataclass(frozen=True)
class Chip:
    platform: str  # "cpu", "gpu" or "tpu"
    architecture: str = ""  # of a GPU: NVIDIA's compute capability, such as "9.0", or AMD's name, such as "gfx942"

    @property
    def capability(self) -> float:
        """NVIDIA's compute capability, and 0 for any other chip."""
        return float(self.architecture) if self.architecture[:1].isdigit() else 0

    @property
    def has_bfloat16(self) -> bool:
        """Whether it multiplies in bfloat16 faster than in float32."""
        if self.architecture.startswith("gfx"):
            return not self.architecture.startswith(AMD_WITHOUT_BFLOAT16)
        return self.platform == "tpu" or self.capability >= 8


def chip_of_device(device: Any) -> Chip:
    """`device` is one of JAX's, present or described, or a mesh's abstract one."""
    if device.platform != "gpu":
        return Chip(device.platform)
    return Chip("gpu", getattr(device, "compute_capability", None) or _architecture(device.device_kind))


@functools.cache
def _architecture(kind: str) -> str:
    for device in jax.local_devices():
        if device.device_kind == kind:
            return getattr(device, "compute_capability", "")
    return next((capability for name, capability in DESCRIBED_GPUS.items() if name in kind.upper()), "")


def chip_of_mesh(mesh: Mesh | AbstractMesh) -> Chip:
    """A mesh that names no device stands for the default one."""
    device = None if mesh.empty else mesh.abstract_mesh.abstract_device  # type: ignore[union-attr]
    return chip_of_device(device or jax.local_devices()[0])


def mesh_around(x: Array) -> AbstractMesh:
    """The mesh that is set, or else the one that x lives on. It is empty if there is neither."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(x).sharding.mesh if mesh.empty else mesh


def chip_of(x: Array) -> Chip:
    return chip_of_mesh(mesh_around(x))
