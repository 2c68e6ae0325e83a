"""What each public module has in `__all__`, read from the sources and stubs with no import."""

import ast
import re
from collections.abc import Iterator

from places import ROOT

PACKAGE = ROOT / "um-py" / "python"
MODULES = ["um", "um.cupy", "um.torch"]
# Users get these from other calls, and their constructors are internal.
NOT_CONSTRUCTED = {"Array", "Lease", "View"}


def _source(module: str) -> tuple[list[ast.stmt], list[str]]:
    """A module's statements, and the package that its relative imports start from."""
    base = PACKAGE.joinpath(*module.split("."))
    files = [base / "__init__.py", base.with_suffix(".py"), base.with_suffix(".pyi")]
    file = next(file for file in files if file.exists())
    return ast.parse(file.read_text()).body, list(file.parent.relative_to(PACKAGE).parts)


def _find(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """The statement that defines a name, if it is in our package, and the module that has it."""
    body, package = _source(module)
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return module, node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return module, node
        imported = isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names)
        if imported and isinstance(node, ast.ImportFrom) and node.level and node.module:
            start = package[: len(package) + 1 - node.level]
            return _find(".".join([*start, node.module]), name)
    return None


def _expand(module: str, text: str) -> str:
    """Spells out type aliases, since their values are what users may pass."""

    def value(name: re.Match[str]) -> str:
        owner = ".".join([*_source(module)[1], name[1]]) if name[1] else module
        home, node = _find(owner, name[2]) or ("", None)
        if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Call):
            return _expand(home, ast.unparse(node.value))
        return name[0]

    return re.sub(r"\b(?:(_\w+)\.)?([A-Z]\w+)", value, text)


def _describe(module: str, path: str, node: ast.stmt) -> Iterator[str]:
    if isinstance(node, ast.AnnAssign):
        yield f"{path}: {_expand(module, ast.unparse(node.annotation))}"
        return
    if not isinstance(node, ast.ClassDef | ast.FunctionDef):
        yield path
        return
    marks = "".join(f" @{ast.unparse(mark)}" for mark in node.decorator_list)
    if isinstance(node, ast.FunctionDef):
        returns = ast.unparse(node.returns) if node.returns else "Any"
        yield path + _expand(module, f"({ast.unparse(node.args)}) -> {returns}") + marks
        return
    yield f"{path}: class({', '.join(map(ast.unparse, node.bases))}){marks}"
    for member in node.body:
        field = ast.unparse(member.target) if isinstance(member, ast.AnnAssign) else "_"
        name = getattr(member, "name", field)
        internal = name == "__init__" and node.name in NOT_CONSTRUCTED
        if not internal and (name.endswith("__") or not name.startswith("_")):
            yield from _describe(module, f"{path}.{name}", member)


def surface() -> list[str]:
    lines: list[str] = []
    for module in MODULES:
        _, names = _find(module, "__all__") or ("", None)
        assert isinstance(names, ast.Assign), f"{module} has no __all__"
        for name in ast.literal_eval(names.value):
            found = _find(module, name)
            assert found, f"{module}.{name} is not defined"
            lines += _describe(found[0], f"{module}.{name}", found[1])
    return sorted(lines)
