"""The tools of a request, and what their schemas say of each parameter."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from sennit import validation as check
from sennit.errors import InvalidArgumentError

Schema: TypeAlias = Mapping[str, Any]

_COMBINATORS = ("anyOf", "oneOf", "allOf")
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int, float),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_STRING_RULES = {"enum", "const", "pattern", "format", "minLength", "maxLength"}


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema
    is_strict: bool = False
    is_enforced: bool = True  # by a grammar that has it; else any arguments pass

    @property
    def properties(self) -> Schema:
        return _mapping(self._resolved.get("properties"))

    def arguments_schema(self) -> Schema:
        """The schema to enforce. Unless it says otherwise, a call may use only the parameters it declares."""
        if not self.is_enforced:
            return {"type": "object"}
        schema = {**self.schema, "type": "object"}
        is_plain = not any(key in schema for key in (*_COMBINATORS, "$ref", "patternProperties"))
        declares = not self.schema or "properties" in schema
        if is_plain and declares and all(key in self.properties for key in self.required):
            schema.setdefault("additionalProperties", False)
        return schema

    def parameters(self) -> dict[str, bool]:
        """Whether each parameter is required, for the formats that write them one by one."""
        if not self.is_enforced:
            return dict.fromkeys(self._declared_keys(), False)
        if found := [key for key in _COMBINATORS if key in self._resolved]:
            raise InvalidArgumentError(
                f"the parameters of the tool {self.name!r:.60} have {found[0]} at their top, which this "
                "model's call format can't enforce; list them under properties, or use tool_choice auto without strict",
                "tools",
            )
        return dict.fromkeys(self.properties, False) | dict.fromkeys(self.required, True)

    def parameter_schema(self, key: str) -> Schema:
        """One parameter's schema, with what it refers to."""
        schema = _mapping(self.properties.get(key)) if self.is_enforced else {}
        if '"$ref"' not in json.dumps(schema):
            return schema
        nested = json.dumps({"allOf": [schema], "$defs": {"tool": self.schema}})
        return _mapping(json.loads(nested.replace('"$ref": "#', '"$ref": "#/$defs/tool')))

    def alternatives(self, key: str) -> list[Schema]:
        """The schemas that a parameter may match, with references followed and unions flattened."""
        found, seen, pending = [], set(), [self.properties.get(key) if self.is_enforced else {}]
        while pending:
            schema = _mapping(item := pending.pop())
            if id(item) in seen:
                continue
            seen.add(id(item))
            members = [member for name in _COMBINATORS for member in _list(schema.get(name))]
            if "$ref" in schema:
                members.append(self._target(schema["$ref"]))
            if members and not {"type", "enum", "const"} & schema.keys():
                pending.extend(reversed(members))
            else:
                found.append(schema)
        return found

    def unwritable(self, key: str, how: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"the tool {self.name!r:.60} has the parameter {key!r:.60}, which this model's call format "
            f"can't write; name it {how}",
            "tools",
        )

    @property
    def _resolved(self) -> Schema:
        return self._target(self.schema["$ref"]) if "$ref" in self.schema else self.schema

    @property
    def required(self) -> list[str]:
        return [key for key in _list(self._resolved.get("required")) if isinstance(key, str)]

    def _declared_keys(self) -> list[str]:
        members = (_mapping(member) for name in _COMBINATORS for member in _list(self._resolved.get(name)))
        schemas = (self._target(member["$ref"]) if "$ref" in member else member for member in members)
        return [*self.properties, *(key for schema in schemas for key in _mapping(schema.get("properties")))]

    def _target(self, reference: object) -> Schema:
        """What a local reference points to. Any other gives the empty schema."""
        base, *path = str(reference).split("/")
        schema = self.schema if base == "#" else {}
        for part in path:
            schema = _mapping(schema.get(part.replace("~1", "/").replace("~0", "~")))
        return schema


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Tool]:
    """Tools in OpenAI's shape, by name."""
    found = {}
    for tool in tools or ():
        function = _mapping(tool.get("function", tool))
        name, schema = function.get("name"), function.get("parameters")
        if not (isinstance(name, str) and name and isinstance(schema, Mapping | None)):
            raise check.refuse("tools", tool, "a function with a name, and a JSON schema for its parameters")
        found[name] = Tool(name, schema or {}, is_strict=function.get("strict") is True)
    return found


def listed_values(schema: Schema) -> list[Any]:
    """Every value that a schema allows, if it lists them."""
    if "const" in schema:
        return [schema["const"]]
    if schema.get("type") == "null":
        return [None]
    return values if isinstance(values := schema.get("enum"), list) else []


def allowed_types(schema: Schema) -> set[type]:
    if values := listed_values(schema):
        return set(map(type, values))
    names = named if isinstance(named := schema.get("type", list(_TYPES)), list) else [named]
    return {kind for name, kinds in _TYPES.items() if name in names for kind in kinds}


def is_free_text(schema: Schema) -> bool:
    return str in allowed_types(schema) and not _STRING_RULES & schema.keys()


def _mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
