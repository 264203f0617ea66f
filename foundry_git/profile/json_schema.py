"""JSON Schemas for editors, from the shapes that validation uses."""

from typing import Any, Literal

import msgspec

from foundry_git.profile import file_keys

_PINS = ["baselineRef", "baselineDigest"]


def json_schema(kind: Literal["profiles", "overlay"]) -> dict[str, Any]:
    """Return a schema of keys, types and names. The rules between steps are beyond a schema."""
    shape = {"profiles": file_keys.Profiles, "overlay": file_keys.Overlay}[kind]
    # Draft 7, which TOML editors support best.
    _, definitions = msgspec.json.schema_components([shape], ref_template="#/definitions/{name}")
    root = definitions.pop(shape.__name__)
    if kind == "overlay":
        root["if"] = {"properties": {"generation": {"const": 1}}, "required": ["generation"]}
        root["then"] = {"required": _PINS}
        root["else"] = {"properties": dict.fromkeys(_PINS, False)}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **root}
    return dict(_for_toml(schema | {"definitions": definitions}))


def _for_toml(node: Any) -> Any:
    """Drop null, which TOML lacks, and all that only Python or OpenAPI understands."""
    if isinstance(node, list | tuple):
        return [_for_toml(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {
        key: _for_toml(value)
        for key, value in node.items()
        if value is not None and key != "discriminator"
    }
    if isinstance(node.get("pattern"), str):  # a parameter has a key of that name too
        node["pattern"] = node["pattern"].replace(r"\Z", "$")
    if {"type": "null"} in node.get("anyOf", ()):
        node |= next(option for option in node.pop("anyOf") if option != {"type": "null"})
    return node
