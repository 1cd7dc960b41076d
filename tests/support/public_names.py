"""Lists the public names of the jobfit on sys.path, one on each line, and finds a listed name again.

    python tests/support/public_names.py >tests/samples/COMMIT/names.txt

A line is `module`, `module:name`, or `module:name(parameters)`, in which an optional parameter ends in `=`.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil

PACKAGES = ("esub", "jobcache", "jobstarter", "jobfit")


def module_names():
    for package in PACKAGES:
        yield package
        found = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
        yield from (module.name for module in found if "._" not in module.name)


def _defined(body):
    """The names that these statements define, or pass on with `import x as x`."""
    for node in body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name, node
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.name, node) for alias in node.names if alias.asname == alias.name)


def find(module, name):
    """Raises AttributeError. A field with no default, or a declared attribute, gives None."""
    *outer, last = name.split(".")
    owner = functools.reduce(getattr, outer, importlib.import_module(module))
    declared = any(last in vars(kind).get("__annotations__", ()) for kind in getattr(owner, "__mro__", ()))
    return getattr(owner, last, None) if declared else getattr(owner, last)


def parameters(value):
    """None for what is not a function, or a class with a constructor of its own."""
    own_class = inspect.isclass(value) and (
        dataclasses.is_dataclass(value) or hasattr(value, "_fields") or inspect.isfunction(value.__init__)
    )
    if (
        not callable(value)
        or not (own_class or inspect.isroutine(inspect.unwrap(value)))
        or hasattr(value, "__members__")
    ):
        return None
    words = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        words.append(stars + parameter.name + "=" * (parameter.default is not parameter.empty))
    return words


def lines():
    for module in module_names():
        yield module
        for name, node in _defined(ast.parse(inspect.getsource(importlib.import_module(module))).body):
            members = [f"{name}.{inner}" for inner, _ in _defined(node.body)] if isinstance(node, ast.ClassDef) else []
            for each in (name, *members):
                if not each.startswith("_") and "._" not in each:
                    words = parameters(find(module, each))
                    yield f"{module}:{each}" + ("" if words is None else f"({' '.join(words)})")


if __name__ == "__main__":
    print("\n".join(dict.fromkeys(lines())))
