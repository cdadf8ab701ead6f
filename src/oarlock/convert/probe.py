"""Describe real APIs, for `check`: a script that reads names as JSON and writes what it finds.

It imports the libraries that it is asked about, so it runs as a process of its own, and in any environment: it needs
only the standard library.
"""

import importlib
import inspect
import json
import sys
import warnings
from typing import Any

_LITERAL = (str, int, float, bool, type(None))


def _resolve(name: str, module: str | None) -> Any:
    """With a module, only that one is imported, as in a converted file."""
    start = module or name.partition(".")[0]
    found = importlib.import_module(start)
    for part in name[len(start) :].split(".")[1:]:
        start += "." + part
        is_package = not module and hasattr(found, "__path__")
        found = importlib.import_module(start) if is_package and not hasattr(found, part) else getattr(found, part)
    return found


def _parameters(found: Any) -> list[list] | None:
    try:
        parameters = inspect.signature(found).parameters.values()
    except (TypeError, ValueError):
        return None
    listed: list[list] = [
        [
            p.name,
            p.kind.name,
            None if p.default is p.empty else repr(p.default) if type(p.default) in _LITERAL else "...",
        ]
        for p in parameters
    ]
    # `(*args, **kwargs)` says nothing of what a function takes.
    return None if [kind for _, kind, _ in listed] == ["VAR_POSITIONAL", "VAR_KEYWORD"] else listed


def _documented(name: str, found: Any) -> str:
    """The signature that opens the docstring of a function written in C++."""
    text = inspect.getdoc(found.__init__ if inspect.isclass(found) else found) or ""
    return text if name.rpartition(".")[2] + "(" in text or "__init__(" in text else ""


def describe(name: str, module: str | None) -> dict:
    try:
        found = _resolve(name, module)
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == name.partition(".")[0]
        return {"error": f"{type(error).__name__}: {error}", "absent": absent}
    return {
        "module": inspect.ismodule(found),
        # A member of an enumeration is a value, even where its class defines a call.
        "callable": callable(found) and not hasattr(type(found), "__members__"),
        "parameters": _parameters(found),
        "documented": _documented(name, found) if callable(found) else "",
    }


def main() -> None:
    request, answer = json.load(sys.stdin), sys.stdout
    sys.stdout = sys.stderr
    sys.path += request["path"]
    warnings.simplefilter("ignore")
    json.dump({name: describe(name, module) for name, module in request["names"]}, answer)


if __name__ == "__main__":
    main()
