"""What `import modelbay` gives, what the plugins declare, and the error codes."""

import dataclasses
import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import msgspec

import modelbay
from tests.release.shapes import json_schema

_PROTOCOLS = ("__enter__", "__exit__", "__call__", "__iter__")


def facts():
    for name in modelbay.__all__:
        yield f"python {name}: exists"
        if inspect.isclass(value := getattr(modelbay, name)):
            yield from _class(f"python {name}", value)
    with modelbay.Client() as client:
        for instance in (client, modelbay.ModelbayError("code", "message"), _tensor_runner()):
            owner = next(kind for kind in type(instance).__mro__ if kind.__name__ in modelbay.__all__)
            for name in filter(_is_public, vars(instance)):
                yield f"python {owner.__name__}.{name}: exists"
    yield from _plugins()
    yield from _error_codes()


def _is_public(name):
    return not name.startswith("_") or name in _PROTOCOLS


def _tensor_runner():
    class Doubler(modelbay.TensorRunner):
        def run(self, feed):
            return feed

    nowhere = Path(__file__).with_name("absent")
    return Doubler(modelbay.Context(path=nowhere, scratch=nowhere), [])


def _class(thing, kind):
    builtin = [base for base in kind.__mro__ if base.__module__ == "builtins"]
    for base in kind.__mro__[1:-1]:
        if base in builtin or base.__name__ in modelbay.__all__:
            yield f"{thing}: subclass of {base.__name__}"
    yield f"{thing}.__init__: exists"
    if inspect.isfunction(kind.__init__):
        yield from _arguments(f"{thing}.__init__", [*inspect.signature(kind).parameters.values()])

    ours = [base for base in kind.__mro__ if base not in builtin]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in filter(_is_public, names):
        yield from _member(f"{thing}.{name}", inspect.getattr_static(kind, name, dataclasses.MISSING))
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if _is_public(field.name):
            yield f"{thing}.{field.name}: dataclass field"
            if field.default_factory is not dataclasses.MISSING:
                yield f"{thing}.{field.name}: default {field.default_factory()!r}"


def _member(thing, value):
    yield f"{thing}: exists"
    if getattr(value, "__isabstractmethod__", False):
        yield f"{thing}: required"
    if isinstance(value, classmethod):
        yield f"{thing}: class method"
        value = value.__func__
    if inspect.isfunction(value):
        _, *parameters = inspect.signature(value).parameters.values()
        yield from _arguments(thing, parameters)
    elif isinstance(value, str | int | float | tuple | list | dict | None):
        yield f"{thing}: default {value!r}"


def _arguments(thing, parameters):
    for position, parameter in enumerate(parameters, start=1):
        argument = f"{thing}.{parameter.name}"
        if parameter.kind == parameter.VAR_POSITIONAL:
            yield f"{thing}: takes more positional arguments"
            continue
        if parameter.kind == parameter.VAR_KEYWORD:
            yield f"{thing}: takes more keyword arguments"
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{argument}: argument {position}"
        if parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"{argument}: keyword argument"
        if parameter.default is parameter.empty:
            yield f"{argument}: required"
        elif repr(parameter.default) != "<factory>":
            yield f"{argument}: default {parameter.default!r}"


def _plugins():
    """The built-in runtimes, through the hook that any plugin has."""
    for entry in entry_points(group="modelbay"):
        if entry.dist.name != "modelbay":
            continue
        for runtime in getattr(entry.load(), "modelbay_runtimes", list)():
            thing = f"runtime {runtime.name}"
            yield from (f"{thing}: alias {alias}" for alias in runtime.aliases)
            yield from (f"{thing}: variant {variant}" for variant in runtime.variants)
            for part in ("options", "settings"):
                yield f"{thing} {part}: exists"
                if form := getattr(runtime, part):
                    schema = msgspec.json.schema(form)
                    yield from json_schema(f"{thing} {part}", schema, schema, is_input=True)


def _error_codes():
    """`ModelbayError` knows the status of each code, and the manual names them all."""
    pages = (Path(__file__).parents[2] / "docs").rglob("*.md")
    for word in {word for page in pages for word in re.findall(r"`([a-z_]+)`", page.read_text())}:
        error = modelbay.ModelbayError(word, "message")
        if error.status:
            yield f"error {word}: status {error.status}"
            yield f"error {word}: type {error.described().type}"
