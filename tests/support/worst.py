"""Requests that cost as much as they can."""


def chain_of_references(depth, wrap=lambda inner: {"type": "object", "properties": {"a": inner}}):
    links = {f"d{index}": wrap({"$ref": f"#/$defs/d{index + 1}"}) for index in range(depth)}
    return {"$defs": links | {f"d{depth}": {"type": "integer"}}, "$ref": "#/$defs/d0"}


def optional_properties(count, prefix="p"):
    properties = {f"{prefix}{index}": {"type": "integer"} for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def chain_of_rules(name, depth):
    links = "".join(f'\n{name}{index}: "a" {name}{index + 1}' for index in range(depth))
    return f'start: {name}0{links}\n{name}{depth}: "b"'


DEEP_CONSTRAINTS = {
    "references": {"json": chain_of_references(2000)},
    "allOf": {"json": chain_of_references(4000, lambda inner: {"allOf": [inner]})},
    "items": {"json": chain_of_references(3000, lambda inner: {"type": "array", "items": inner})},
    "rules": {"grammar": chain_of_rules("r", 12_000)},
    "terminals": {"grammar": chain_of_rules("T", 12_000)},
    "groups": {"regex": "(" * 50_000 + "a" + ")" * 50_000},
}
# Each begins like a reply of "aaa...", and the last holds 4,095 characters of it back.
STOPS = [f"a{index}".ljust(4096, "a") for index in range(255)] + ["a" * 4095 + "b"]
