"""What a module's source does and which other modules it uses, read without running it."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from typing import NamedTuple


class Reference(NamedTuple):
    """A module, or something in it: `Reference("os", ("path", "join"))`."""

    module: str
    attributes: tuple[str, ...] = ()

    def then(self, *attributes: str) -> Reference:
        return Reference(self.module, (*self.attributes, *attributes))


@dataclass(frozen=True)
class ParsedModule:
    code: bytes
    """The source in one layout, with no comments or docstrings."""
    imports: tuple[tuple[str, Reference], ...] = ()
    """Each name that an import binds, in any scope, and what it stands for."""
    needs: tuple[Reference, ...] = ()
    """What the module's own code uses, and what it imports for the side effects."""


@cache
def parse(source: bytes, package: str, *, is_package: bool) -> ParsedModule:
    """`package` is the one that relative imports start from."""
    try:
        tree = _WithoutDocstrings().visit(ast.parse(source))
    except SyntaxError, ValueError:  # such as a compiled extension
        return ParsedModule(source)
    names = set(_dotted_names(tree))
    imports, needs = [], []
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            bound, target = _binding(node, alias, package)
            imports.append((bound, target))
            uses = [target.then(*rest) for first, *rest in names if first == bound]
            needs += uses
            if isinstance(node, ast.Import):
                # `import a.b` runs that module, and takes nothing from it.
                needs.append(Reference(alias.name, ("__name__",)))
            elif bound == "*" or not (uses or is_package):
                needs.append(target)
            elif not uses and node in tree.body:
                # A package's `from .a import b` only passes `b` on, unless `b` is a module.
                needs.append(Reference(f"{target.module}.{alias.name}"))
    return ParsedModule(ast.unparse(tree).encode(), tuple(imports), tuple(needs))


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _binding(
    node: ast.Import | ast.ImportFrom, alias: ast.alias, package: str
) -> tuple[str, Reference]:
    if isinstance(node, ast.Import):
        module = alias.name if alias.asname else alias.name.partition(".")[0]
        return alias.asname or module, Reference(module)
    module = "." * node.level + (node.module or "")
    try:
        module = resolve_name(module, package)
    except ImportError:  # Code that is both a script and part of a package tries each way.
        module = node.module or alias.name
    return alias.asname or alias.name, Reference(module, () if alias.name == "*" else (alias.name,))


def _dotted_names(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """Each name in the code, with the attributes that follow it: `("np", "random", "seed")`."""
    attributes: tuple[str, ...] = ()
    while isinstance(node, ast.Attribute):
        attributes, node = (node.attr, *attributes), node.value
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id, *attributes
    for child in ast.iter_child_nodes(node):
        yield from _dotted_names(child)
