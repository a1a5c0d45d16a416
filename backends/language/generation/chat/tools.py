"""The tools that a request offers, and which of them the model may or must call."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from backends.errors import InputError
from backends.language.generation.structured.narrowing import Schema
from backends.language.generation.structured.schemas import (
    MAX_SUBSCHEMAS,
    CompiledSchema,
    UnsupportedSchema,
    compile_schema,
)
from backends.plugins.options import unknown

MAX_TOOLS = 128

_NO_ARGUMENTS: Schema = {"type": "object", "additionalProperties": False}


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_.:/-]{1,128}", self.name):
            raise ValueError("a function's name has 1 to 128 ASCII letters, digits or _.:/-")


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class _Name(Struct):
    name: str


class NamedTool(Struct, tag="function"):
    function: _Name


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Meta(min_length=1)]


class AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: _Allowed


class ToolSettings(Struct):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class Toolset:
    """The functions that the model may call in its answer. Empty if it may call none."""

    functions: list[Function]
    is_forced: bool = False
    parallel: bool = False

    def described(self) -> list[dict[str, Any]]:
        """As chat templates take them. Many fail without a description or parameters."""
        return [
            {
                "type": "function",
                "function": {
                    "name": function.name,
                    "description": function.description or "",
                    "parameters": function.parameters or {"type": "object", "properties": {}},
                },
            }
            for function in self.functions
        ]

    def argument_schemas(self) -> dict[str, CompiledSchema]:
        """Return the schema that each function's arguments are held to, by its name.

        A grammar fixes the order of properties, which can lose one that a model writes out of turn. So a call
        that is neither forced nor strict may have any object.
        """
        schemas = {}
        size = 0
        for function in self.functions:
            is_constrained = self.is_forced or function.strict
            schemas[function.name] = (
                _own_schema(function) if is_constrained else compile_schema({"type": "object"})
            )
            size += schemas[function.name].size
            if size > MAX_SUBSCHEMAS:
                message = (
                    f"the forced or strict tools have more than {MAX_SUBSCHEMAS:,} subschemas; offer fewer"
                )
                raise InputError(message, param="tools")
        return schemas


def _own_schema(function: Function) -> CompiledSchema:
    schema = function.parameters or _NO_ARGUMENTS
    types = schema.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise InputError(f'the parameters of {function.name} must have "type": "object"', param="tools")
    try:
        return compile_schema(_NO_ARGUMENTS if _lists_no_arguments(schema) else schema | {"type": "object"})
    except UnsupportedSchema as error:
        raise InputError(f"for {function.name}, {error}", param="tools") from None


def _lists_no_arguments(parameters: Schema) -> bool:
    """Clients write this for a function without arguments, although as a schema it allows any."""
    says_more = parameters.keys() - {"type", "properties", "required", "title", "description", "$schema"}
    return parameters.get("properties") == {} and not parameters.get("required") and not says_more


def choose_tools(settings: ToolSettings) -> Toolset:
    functions = [tool.function for tool in settings.tools]
    names = Counter(function.name for function in functions)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InputError(f"two tools are called {repeated[0]}; give each its own name", param="tools")

    choice = settings.tool_choice
    if choice == "none":
        return Toolset([])
    if choice != "auto" and not functions:
        raise InputError('"tool_choice" needs "tools"', param="tool_choice")
    if isinstance(choice, NamedTool):
        return Toolset(_named([choice], functions), is_forced=True)
    if isinstance(choice, AllowedTools):
        functions = _named(choice.allowed_tools.tools, functions)
        choice = choice.allowed_tools.mode
    return Toolset(functions, is_forced=choice == "required", parallel=settings.parallel_tool_calls)


def _named(wanted: list[NamedTool], functions: list[Function]) -> list[Function]:
    names = [tool.function.name for tool in wanted]
    offered = [function.name for function in functions]
    for name in names:
        if name not in offered:
            raise InputError(unknown("tool", name[:200], offered), param="tool_choice")
    return [function for function in functions if function.name in names]
