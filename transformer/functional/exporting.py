"""Lets `jax.export` serialise functions that take or return our dataclasses."""

from typing import TypeVar

import jax

T = TypeVar("T")


def exportable(cls: type[T]) -> type[T]:
    """For a dataclass that is a pytree with no static fields. Exported files hold its name, so that is public."""
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"transformer.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
        from_children=lambda _, children: cls(*children),
    )
