"""Saving policies, models and explorations as .npz files, with no pickle."""

import dataclasses
import importlib
import json
import os
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from regime_jax._core.tracing import RECORDS
from regime_jax.io.files import atomic_write, check_version, read_arrays

FORMAT = 2
HEADER = "regime_jax"


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Write a policy, model, exploration, design, fit or result, or a dict or list of them."""
    arrays: dict[str, Any] = {}

    def encode(node: Any) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            if jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
                key = cast(jax.Array, node)
                return {
                    "key": encode(jax.random.key_data(key)),
                    "kind": str(jax.random.key_impl(key)),
                }
            if node.dtype == object:
                raise ValueError("cannot save an array of Python objects")
            arrays[name := f"array_{len(arrays)}"] = np.asarray(node)
            return {"array": name}
        if callable(node) and not dataclasses.is_dataclass(node):
            raise ValueError("cannot save a function: of an environment, save the learned model")
        if dataclasses.is_dataclass(node) and RECORDS.get(type(node).__name__) is type(node):
            saved = (x.name for x in dataclasses.fields(node) if "unsaved" not in x.metadata)
            fields = {name: encode(getattr(node, name)) for name in saved}
            return {"record": type(node).__name__, "fields": fields}
        if isinstance(node, dict):
            return {"dict": [[encode(name), encode(item)] for name, item in node.items()]}
        children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
        if jax.tree_util.treedef_is_leaf(structure) and children:
            raise ValueError(f"cannot save a {type(node).__name__}")
        # A simulator's own state classes come back as tuples of their fields.
        return {
            "list" if isinstance(node, list) else "tuple": [encode(child) for child in children]
        }

    header = json.dumps({"format": FORMAT, "value": encode(value)})
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays, **{HEADER: header})  # type: ignore[arg-type]


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote."""
    arrays = read_arrays(path)
    if HEADER not in arrays:
        raise ValueError(f"{path} was not written by regime_jax.save")
    header = json.loads(str(arrays[HEADER]))
    check_version(path, header["format"], FORMAT)
    # Importing the pipeline registers every record that the core can save.
    importlib.import_module("regime_jax.pipeline.run")

    def decode(node: Any) -> Any:
        match node:
            case {"array": name}:
                array = arrays[name]
                return jnp.asarray(array) if array.dtype.kind in "biuf" else array
            case {"key": data, "kind": kind}:
                return jax.random.wrap_key_data(decode(data), impl=kind)
            case {"record": name, "fields": fields}:
                if name not in RECORDS:
                    raise ValueError(f"{path} holds a {name}: import the module that defines it")
                values = {field: decode(item) for field, item in fields.items()}
                return RECORDS[name](
                    **(_from_format_1(name, values) if header["format"] == 1 else values)
                )
            case {"dict": items}:
                return {decode(name): decode(item) for name, item in items}
            case {"list": items}:
                return [decode(item) for item in items]
            case {"tuple": items}:
                return tuple(decode(item) for item in items)
        return node

    return decode(header["value"])


def _from_format_1(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    if name == "Exploration":
        # The explorer's settings and state stood beside its statistics, and are now among them.
        statistics, state = fields.pop("statistics"), fields.pop("state")
        parts = {"optimism": fields.pop("optimism")} | ({} if state is None else {"state": state})
        return fields | {"planner": dataclasses.replace(statistics, **parts)}
    if name == "Result":
        # Only advantages have weights for each step and yet comparisons of one step each.
        return fields | {"rewarded": fields["differences"].ndim != fields["theta"].ndim}
    return fields
