"""Why a function compiled again: what differs from the nearest of its earlier calls, and the remedy."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from transformer.compilation.arguments import Arguments, Array, Node, Static, Value, array
from transformer.compilation.jax_state import Input
from transformer.compilation.report import Finding

REMEDIES = {
    "shape": "Pad the argument to one shape, or to a few bucket sizes.",
    "dtype": "Cast the argument to one dtype before the call.",
    "weak type": "A Python number has a weak type, so pass jnp.asarray(value, dtype) from the first call on.",
    "static value": "Keep to a few values. If it is a number, pass it as an array that is not static.",
    "static object": "Create the object once and reuse it, or give its class __eq__ and __hash__.",
    "tree structure": "Pass the same keys and containers in every call, with zeros in place of None.",
    "sharding": "Place the argument with jax.device_put before the first call, as later calls have it.",
    "new function": "Create and jit the function once, outside the loop, and pass what varies as arguments.",
    "transformation": "Each form needs its own program; to get one, apply jit last, around grad and vmap.",
    "setting": "Choose the setting once, before the first call.",
    "unknown": "Look for a changed JAX setting or jax.clear_caches(), or run with JAX_EXPLAIN_CACHE_MISSES=1.",
}
EAGER_REMEDY = "Move this line into a jitted function that is called with fixed shapes."
NEW_FUNCTION = "The function object was made anew, and JAX keeps a program only for the object that it compiled."
MOST_CHANGES = 3  # of each kind, named in one cause
VALUE_WIDTH = 100  # characters


@dataclass
class Call:
    """All that decides whether JAX can reuse a program."""

    function: Callable[[], Any] | None  # a weak reference; None if it is not known
    form: tuple[str, ...]  # the wrappers around the user's function, such as grad's
    arguments: Arguments
    inputs: list[Input] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


class Change(NamedTuple):
    kind: str  # a key of REMEDIES
    sentence: str
    path: str = ""
    size: int = 1  # how many things about the argument changed


def _from_to(old: object, new: object) -> str:
    """Long values are cut to where they differ."""
    texts = str(old), str(new)
    alike = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    start = max(0, alike - VALUE_WIDTH // 3) if max(map(len, texts)) > VALUE_WIDTH else 0
    end = start + VALUE_WIDTH
    return "from {} to {}".format(*("…" * (start > 0) + text[start:end] + "…" * (len(text) > end) for text in texts))


def _change(path: str, old: Value | None, new: Value | None) -> Change:
    values = _from_to(old or "absent", new or "absent")
    if path == "<keywords>":
        return Change("tree structure", f"The arguments passed by keyword changed {values}.", path)
    if isinstance(old, Array) and isinstance(new, Array):
        kind = "shape" if old.shape != new.shape else "dtype" if old.dtype != new.dtype else "weak type"
        if kind == "shape" and old.dtype != new.dtype:
            return Change(kind, f"The shape and dtype of `{path}` changed {values}.", path, size=2)
        return Change(kind, f"The {kind} of `{path}` changed {values}.", path)
    if isinstance(old, Static) and isinstance(new, Static) and old.text == new.text:
        if path == "self" and not new.text.endswith(" object>"):
            return Change("new function", NEW_FUNCTION, path)
        if new.text.endswith("Jaxpr object>"):  # of a scan, a cond or a while_loop outside jit
            return Change("new function", "Its body is a function that was made anew.", path)
        return Change(
            "static object", f"The static value `{path}`, {new}, was made anew, and does not equal the last one.", path
        )
    if isinstance(old, Array | Node) or isinstance(new, Array | Node):
        return Change("tree structure", f"The tree structure of `{path}` changed {values}.", path)
    return Change("static value", f"The static value `{path}` changed {values}.", path)


def _argument_changes(old: Arguments, new: Arguments) -> list[Change]:
    """Where a container changed, what it holds is not listed too."""
    changes: list[Change] = []
    inside: tuple[str, ...] = ()
    for path in {**new, **old}:
        if old.get(path) == new.get(path) or path.startswith(inside) or (path == "<keywords>" and changes):
            continue
        changes.append(_change(path, old.get(path), new.get(path)))
        if not isinstance(old.get(path), Array) or not isinstance(new.get(path), Array):
            inside += (f"{path}.", f"{path}[")
    return changes


def _placement(sharding: jax.sharding.Sharding | None) -> str:
    if sharding is None:
        return "uncommitted"
    memory = f" in {sharding.memory_kind}" if sharding.memory_kind not in (None, "device") else ""
    if isinstance(sharding, jax.sharding.NamedSharding):
        mesh = sharding.mesh
        devices = f" of devices {mesh.device_ids.ravel().tolist()}" if isinstance(mesh, jax.sharding.Mesh) else ""
        return f"{sharding.spec} on the mesh {dict(mesh.shape)}{devices}{memory}"
    if sharding.num_devices == 1:
        return f"{next(iter(sharding.device_set))}{memory} (committed)"
    return repr(sharding)


def _input_changes(old: Sequence[Input], new: Sequence[Input]) -> list[Change]:
    changes = []
    for index, (before, now) in enumerate(zip(old, new, strict=False)):
        name = now.name or f"input {index}"
        if array(before.aval) != array(now.aval):
            changes.append(_change(name, array(before.aval), array(now.aval)))
        elif before.sharding != now.sharding:
            values = _from_to(_placement(before.sharding), _placement(now.sharding))
            changes.append(Change("sharding", f"The sharding of `{name}` changed {values}.", name))
    return changes


def _setting_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    changed = {name: _from_to(old[name], new[name]) for name in new if name in old and old[name] != new[name]}
    return [Change("setting", f"The setting `{name}` changed {values}.", name) for name, values in changed.items()]


def _nearest(call: Call, earlier: Sequence[Call]) -> list[Change]:
    """Arguments decide first, then their shardings, then settings. Of calls that are as near, the latest counts."""
    by_arguments = [(_argument_changes(each.arguments, call.arguments), each) for each in reversed(earlier)]
    alike = [each for changes, each in by_arguments if not changes]
    if not alike:
        return min((changes for changes, _ in by_arguments), key=lambda found: sum(x.size for x in found))
    by_inputs = [(_input_changes(each.inputs, call.inputs), each) for each in alike]
    alike = [each for changes, each in by_inputs if not changes]
    if not alike:
        return min((changes for changes, _ in by_inputs), key=len)
    return min((_setting_changes(each.settings, call.settings) for each in alike), key=len)


def _changes(call: Call, earlier: Sequence[Call]) -> list[Change]:
    same_form = [each for each in earlier if each.form == call.form]
    if not same_form:
        forms = (" of ".join(each.form) for each in (earlier[-1], call))
        return [Change("transformation", f"The function is compiled in another form: it went {_from_to(*forms)}.")]
    function = call.function and call.function()
    same = [each for each in same_form if function is None or (each.function and each.function()) == function]
    if not same:  # the same object might have had to compile too
        return [*_nearest(call, same_form), Change("new function", NEW_FUNCTION)]
    return _nearest(call, same) or [Change("unknown", "The arguments are as before, but JAX had no program for them.")]


def explain(call: Call, earlier: Sequence[Call], operation: str | None = None) -> Finding:
    """`earlier` are the compilations of the same function, or outside jit of one `operation` on one line."""
    changes = list({change.sentence: change for change in _changes(call, earlier)}.values())
    kinds = list(dict.fromkeys(change.kind for change in changes))
    first: dict[tuple[str, str], Change] = {}  # one change stands for those of its kind in the same argument
    for change in changes:
        first.setdefault((change.kind, re.split(r"[.\[]", change.path)[0]), change)
    named = [each for kind in kinds for each in [x for x in first.values() if x.kind == kind][:MOST_CHANGES]]
    sentences = [change.sentence for change in named]
    if len(changes) > len(named):
        sentences.append(f"In all, {len(changes):,} things differ from the earlier call.")
    if operation is not None:
        return Finding(kinds[0], f"{operation}: {' '.join(sentences)}", EAGER_REMEDY)
    return Finding(kinds[0], " ".join(sentences), " ".join(REMEDIES[kind] for kind in kinds))
