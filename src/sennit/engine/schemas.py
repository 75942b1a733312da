"""Takes out of a JSON schema what llguidance would refuse, though it rules nothing out."""

from collections.abc import Mapping
from typing import Any

_DATA_KEYS = ("const", "enum", "default", "examples", "required", "dependentRequired")
_KEYS_OF_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment", "deprecated")
# Keywords that llguidance lacks, and the only type of value that each constrains.
_CONSTRAINED_TYPES = {
    **dict.fromkeys(("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("propertyNames", "unevaluatedProperties"), "object"),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "dependencies"), "object"),
}
# Any other format only annotates, as all do by default in JSON Schema.
_ENFORCED_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
_UUID_FORMATS = tuple(f"uuid{version}" for version in range(1, 9))
# llguidance can't spell wider ranges. A reply within a narrower one still matches the schema.
_LARGEST_BOUND = 2**63 - 1024


def simplified(schema: Any) -> Any:
    """A copy that matches nothing that the schema doesn't, apart from text in an unknown format."""
    if isinstance(schema, list | tuple):
        return [simplified(item) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {key: _value(key, value) for key, value in schema.items() if not _is_idle(schema, key, value)}


def _value(key: str, value: Any) -> Any:
    if key in _DATA_KEYS:
        return value
    if key in _KEYS_OF_NAMED_SCHEMAS and isinstance(value, Mapping):
        return {name: simplified(member) for name, member in value.items()}
    if key == "format" and value in _UUID_FORMATS:
        return "uuid"
    if key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
        return max(value, -_LARGEST_BOUND)
    if key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
        return min(value, _LARGEST_BOUND)
    return simplified(value)


def _is_idle(schema: Mapping[str, Any], key: str, value: Any) -> bool:
    if key in _CONSTRAINED_TYPES and _rules_out(schema, _CONSTRAINED_TYPES[key]):
        return True
    match key:
        case "format":
            return isinstance(value, str) and value not in (*_ENFORCED_FORMATS, *_UUID_FORMATS)
        case "description":  # llguidance would accept it, but it counts towards the limit on size
            return isinstance(value, str)
        case "deprecated":
            return isinstance(value, bool)
        case "contentSchema" | "$vocabulary":
            return True
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "not" if isinstance(value, Mapping) and value.keys() == {"type"}:
            return _rules_out(schema, value["type"])
        case "not" | "exclusiveMinimum" | "exclusiveMaximum":  # the bounds were flags in draft 4
            return value is False
        case "propertyNames":
            return _allows_anything(value, type="string", minLength=0)
        case "unevaluatedProperties" | "unevaluatedItems":
            return _allows_anything(value)
        case "dependentRequired" | "dependentSchemas" | "dependencies":
            return isinstance(value, Mapping) and all(x == [] or _allows_anything(x) for x in value.values())
        case "if":
            return all(_allows_anything(schema.get(branch, True)) for branch in ("then", "else"))
        case "then" | "else":
            return "if" not in schema or _allows_anything(value)
        case "minContains" | "maxContains":
            return "contains" not in schema or _is_idle(schema, "contains", schema["contains"])
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
    return False


def _rules_out(schema: Mapping[str, Any], kind: Any) -> bool:
    """Whether the schema's own `type` leaves no value of this type. Numbers and integers overlap."""
    given = schema.get("type")
    kinds = [given] if isinstance(given, str) else given
    return (
        kind in ("array", "object", "string", "boolean", "null")
        and isinstance(kinds, list | tuple)
        and kind not in kinds
    )


def _allows_anything(schema: Any, **given: Any) -> bool:
    """`given` holds what is true of the value anyway."""
    return schema is True or (
        isinstance(schema, Mapping)
        and all(key in _ANNOTATIONS or (key in given and given[key] == schema[key]) for key in schema)
    )
