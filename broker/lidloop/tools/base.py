"""The tool interface: definitions, parameter validation and errors."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from lidloop_resources import render_prompt


class ToolError(Exception):
    """A failed tool call. The model reads the message, so it must say what to do next."""


class ToolParams(msgspec.Struct, forbid_unknown_fields=True):
    """Base class of a tool's parameters. The encoded field names form the tool's input schema."""


@dataclass(frozen=True)
class CallContext:
    """What a tool knows about a call, apart from its arguments."""

    key: str  # unique in the store, and stable across restarts
    requested_at: float  # wall-clock time of the response that contains the call
    max_result_bytes: int
    step: int  # the step of that response
    first_step: int  # the oldest step that compaction has left in the model's context


@dataclass(frozen=True)
class Tool:
    """A tool's definition for the model, and its implementation.

    If `run` returns a string, its effects and its result are stored in one transaction. If it returns an
    awaitable and is interrupted, it runs again only if it is `idempotent`.
    """

    definition: dict[str, Any]
    run: Callable[[dict[str, Any], CallContext], str | Awaitable[str]]
    parallel: bool = False
    idempotent: bool = False

    @property
    def name(self) -> str:
        return str(self.definition["name"])


def create_tool[P: ToolParams](
    name: str,
    params_type: type[P],
    run: Callable[[P, CallContext], str | Awaitable[str]],
    *,
    parallel: bool = False,
    idempotent: bool = False,
) -> Tool:
    """Create the tool `name`, which validates its arguments as `params_type` and passes them to `run`."""

    def validate_and_run(arguments: dict[str, Any], context: CallContext) -> str | Awaitable[str]:
        if "description" not in params_type.__struct_fields__:  # models often add it, and it has no effect
            arguments = {key: value for key, value in arguments.items() if key != "description"}
        try:
            params = msgspec.convert(arguments, params_type, strict=False)
        except msgspec.ValidationError as error:
            names = ", ".join(params_type.__struct_encode_fields__) or "none"
            raise ToolError(render_prompt("tools.invalid_arguments", error=error, names=names)) from error
        return run(params, context)

    return Tool(build_tool_definition(name, params_type), validate_and_run, parallel, idempotent)


@cache
def build_tool_definition(name: str, params_type: type[ToolParams]) -> dict[str, Any]:
    """Build the definition that the model sees. Its description is the prompt `descriptions.<name>`."""
    [schema], components = msgspec.json.schema_components([params_type])
    return {
        "name": name,
        "description": render_prompt(f"descriptions.{name}"),
        "input_schema": _simplify_schema(schema, components),
    }


def _simplify_schema(schema: dict[str, Any], components: dict[str, Any]) -> dict[str, Any]:
    """Inline references, and keep only the JSON Schema keywords that every model and server accepts."""
    if "$ref" in schema:
        return _simplify_schema(components[schema["$ref"].rpartition("/")[2]], components)
    if "anyOf" in schema:
        non_null = next(branch for branch in schema["anyOf"] if branch.get("type") != "null")
        return _simplify_schema(non_null, components)
    simplified = {key: schema[key] for key in ("type", "enum", "required") if schema.get(key)}
    if "enum" in simplified:
        simplified["type"] = "string"
    if "items" in schema:
        simplified["items"] = _simplify_schema(schema["items"], components)
    if "properties" in schema:
        simplified["properties"] = {
            name: _simplify_schema(subschema, components) for name, subschema in schema["properties"].items()
        }
    return simplified


def validate_text(parameter_name: str, text: str, max_bytes: int) -> None:
    """Raise `ToolError` if `text` is blank or longer than `max_bytes`."""
    if not text.strip():
        raise ToolError(render_prompt("tools.empty_parameter", name=parameter_name))
    if (size := len(text.encode())) > max_bytes:
        raise ToolError(
            render_prompt("tools.parameter_too_long", name=parameter_name, size=size, max_bytes=max_bytes)
        )
