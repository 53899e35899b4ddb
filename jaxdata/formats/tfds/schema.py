"""Reads features.json, in either dialect, into one small tree."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias


@dataclass(frozen=True)
class Leaf:
    """One stored tensor. `lengths` has an entry for each sequence around it, outermost first."""

    dtype: str
    shape: tuple[int | None, ...] = ()
    encoding: Literal["none", "bytes", "zlib", "image"] = "none"
    lengths: tuple[int | None, ...] = ()
    optional: bool = False
    is_label: bool = False
    classes: int | None = None


Schema: TypeAlias = "Leaf | dict[str, Schema]"

# The new dialect names a kind by its field, and the old one by its class.
_KINDS = {
    "featuresDict": ["FeaturesDict"],
    "tensor": ["Tensor", "Scalar"],
    "classLabel": ["ClassLabel"],
    "image": ["Image", "LabeledImage"],
    "video": ["Video"],
    "audio": ["Audio"],
    "boundingBox": ["BBoxFeature"],
    "text": ["Text"],
    "translation": ["Translation", "TranslationVariableLanguages"],
    "sequence": ["Sequence", "Dataset"],
}
_TEXT = Leaf("string")


def read_schema(node: Mapping[str, Any]) -> Schema:
    """Raises a ValueError, KeyError, TypeError or AttributeError on JSON that is no feature."""
    name, kind, content, is_proto = _unwrapped(node)
    if kind == "featuresDict":
        children = content.get("features", {}) if is_proto else content
        schemas = {key: read_schema(child) for key, child in children.items()}
        return {key: schema for key, schema in schemas.items() if schema != {}}  # stores nothing
    content = {re.sub("_(.)", lambda m: m[1].upper(), key): value for key, value in content.items()}
    if kind == "sequence":
        return _in_sequence(read_schema(content["feature"]), _size(content.get("length")) or None)
    if kind == "classLabel":
        return Leaf("int32", is_label=True, classes=_size(content.get("numClasses")))
    if kind == "boundingBox":
        return Leaf("float32", (4,))
    if kind == "text":
        # features.json does not tell Text(optional=True), whose records may lack the key.
        return (
            Leaf("int64", (None,)) if content.get("useEncoder") else Leaf("string", optional=True)
        )
    if kind == "translation":
        if name == "TranslationVariableLanguages" or content.get("variableLanguagesPerExample"):
            return _in_sequence({"language": _TEXT, "translation": _TEXT}, None)
        return dict.fromkeys(content["languages"], _TEXT)
    if content.get("lazyDecode"):
        return _TEXT

    sizes = content.get("shape") or ()
    shape = tuple(map(_size, sizes.get("dimensions", ()) if isinstance(sizes, dict) else sizes))
    dtype = content.get("dtype", "uint8").removeprefix("tf.")
    if kind == "image":
        return Leaf(dtype, shape, "image")
    if kind == "video":
        return Leaf(dtype, shape[1:], "image", shape[:1] or (None,))
    encoding: Any = (content.get("encoding") or "none").lower()
    if encoding not in ("none", "bytes", "zlib"):
        raise ValueError(f"The encoding {encoding!r} is unknown.")
    dtype = "string" if dtype in ("str", "str_", "object", "object_") else dtype
    return Leaf(dtype, shape, encoding, optional=bool(content.get("optional")))


def _unwrapped(node: Mapping[str, Any]) -> tuple[str, str, Any, bool]:
    """A feature's class, its kind, its settings, and whether those are in the new dialect."""
    name = node.get("type", node.get("pythonClassName", "")).rpartition(".")[2]
    for kind in _KINDS.keys() & node.keys():
        return name, kind, node[kind], True
    content = node["content"] if "type" in node else node["jsonFeature"]["json"]
    content = json.loads(content) if isinstance(content, str) else content
    for kind, classes in _KINDS.items():
        if name in classes:
            return name, kind, content, "proto_cls" in node
    raise ValueError(f"The feature class {name!r} is not TFDS's own. Pass features=.")


def _size(value: Any) -> int | None:
    return None if value is None or int(value) < 0 else int(value)


def _in_sequence(schema: Schema, length: int | None) -> Schema:
    if isinstance(schema, Leaf):
        return replace(schema, lengths=(length, *schema.lengths))
    return {name: _in_sequence(child, length) for name, child in schema.items()}
