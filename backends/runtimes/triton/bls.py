"""Calls to other models, which Triton names business logic scripting. They are not served."""

import ast
from collections.abc import Iterator

_REQUEST_METHODS = ("exec", "async_exec")
_FUNCTIONS = ("load_model", "unload_model", "is_model_ready")
_UTILS = "triton_python_backend_utils"
_CONDITIONAL = (
    *(ast.If, ast.IfExp, ast.BoolOp, ast.While, ast.Match, ast.Try, ast.TryStar),
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda),
)


def refusal(call: str, model_name: str | bytes = "") -> str:
    if isinstance(model_name, bytes):
        model_name = model_name.decode(errors="replace")
    target = f' for "{model_name[:200]}"' if model_name else ""
    return (
        f"{call}{target}: calls to other models (BLS) are not served; load that model in this one's code, "
        "or serve it as a backend of its own and call it with a client"
    )


def calls(tree: ast.Module) -> dict[ast.Call, str]:
    """A source file's calls to other models, with the names of what they call."""
    names = _names_from_utils(tree)
    called = {node: ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    makes_requests = any(names.get(function) == "InferenceRequest" for function in called.values())
    found = {}
    for node, function in called.items():
        if names.get(function) in _FUNCTIONS:
            found[node] = names[function]
        elif makes_requests and isinstance(node.func, ast.Attribute) and node.func.attr in _REQUEST_METHODS:
            found[node] = f"InferenceRequest.{node.func.attr}"
    return found


def certain_calls(tree: ast.Module) -> dict[ast.Call, str]:
    """Those that the model's `initialize` or `execute` makes outside any condition or `try`."""
    classes = [
        node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "TritonPythonModel"
    ]
    reached = {
        node
        for model in classes
        for method in model.body
        if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef)
        and method.name in ("initialize", "execute")
        for node in _always_run(method)
    }
    return {node: name for node, name in calls(tree).items() if node in reached}


def _always_run(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _CONDITIONAL):
            yield child
            yield from _always_run(child)


def _names_from_utils(tree: ast.Module) -> dict[str, str]:
    """How the file spells the names of interest, such as {"pb_utils.load_model": "load_model"}."""
    members = ("InferenceRequest", *_FUNCTIONS)
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name == _UTILS:
                    names |= {f"{alias.asname or _UTILS}.{member}": member for member in members}
        elif isinstance(node, ast.ImportFrom) and node.module == _UTILS:
            names |= {alias.asname or alias.name: alias.name for alias in node.names}
    return names
