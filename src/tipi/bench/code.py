"""A fingerprint of the code that a function or a class runs, found by following its imports.

It holds no paths, so it is the same on every machine that has the same code.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Set
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from pkgutil import get_importer

from tipi.bench.syntax import ParsedModule, Reference, parse

_installed = cache(metadata.packages_distributions)


def code_fingerprint(
    roots: Iterable[object], *, choices: Set[str] = frozenset(), dependencies: bool = False
) -> str:
    """Hash the modules that `roots` need: a library by its version, any other by its source.

    Args:
        roots: Classes, functions and `Reference`s.
        choices: Names of which a run uses only one. A module that imports them all is their
            registry, and its uses of them are not followed.
        dependencies: Also count the libraries that only tipi imports. Most change no result,
            and some are optional.
    """
    closure = _ImportClosure(choices, dependencies)
    for root in roots:
        if isinstance(root, Reference):
            closure.follow(root)
        else:
            for spec in _homes(root):
                closure.enter(spec)
    return hashlib.sha256(repr(sorted(closure.found)).encode()).hexdigest()[:32]


class _ImportClosure:
    def __init__(self, choices: Set[str], dependencies: bool) -> None:
        self.found: set[tuple[str, str]] = set()
        """Each module with the hash of its code, and each library with its version."""
        self._choices, self._dependencies = choices, dependencies
        self._entered: dict[tuple[str, str | None], ParsedModule | None] = {}
        self._followed: set[Reference] = set()

    def enter(self, spec: ModuleSpec | None) -> ParsedModule | None:
        """Count a module and what it needs. Give it back, unless it is a library's."""
        if spec is None or _top(spec.name) in sys.stdlib_module_names:
            return None
        if (key := (spec.name, spec.origin)) in self._entered:
            return self._entered[key]
        self._entered[key] = None
        if libraries := _libraries(spec):
            self.found |= libraries
            return None
        module = self._entered[key] = _read(spec)
        self.found.add((spec.name, hashlib.sha256(module.code).hexdigest()))
        self.enter(_find(spec.name.rpartition(".")[0]))  # A package runs before its modules do.
        named = {name for need in module.needs for name in need.attributes}
        skipped = self._choices if self._choices <= named else frozenset()
        for need in module.needs:
            if skipped.isdisjoint(need.attributes):
                self.follow(need, spec.name)
        return module

    def follow(self, reference: Reference, importer: str = "") -> None:
        """Count what a reference leads to, through any modules that only pass it on."""
        name, attributes = reference
        leaves_tipi = _top(importer) == "tipi" != _top(name)
        if reference in self._followed or (leaves_tipi and not self._dependencies):
            return
        self._followed.add(reference)
        if not (module := self.enter(_find(name))):
            return
        for bound, target in module.imports:
            # Code that holds the module itself may take anything from it.
            if not attributes or bound == attributes[0]:
                self.follow(target.then(*attributes[1:]), name)
        if attributes:
            self.follow(Reference(f"{name}.{attributes[0]}", attributes[1:]))


def _homes(thing: object) -> Iterator[ModuleSpec | None]:
    """The modules that define a function, or a class and its bases."""
    if inspect.isfunction(thing):
        yield thing.__globals__.get("__spec__")
    elif isinstance(thing, type):
        for base in thing.__mro__:
            if base.__module__ in sys.modules:
                yield _find(base.__module__)
            else:  # Its file was loaded by path, and only its methods know where that is.
                for function in filter(inspect.isfunction, vars(base).values()):
                    yield from _homes(function)


def _find(name: str) -> ModuleSpec | None:
    """Where a module is, if there is one. `find_spec` alone would run the packages above it."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package, _, last = name.rpartition(".")
    if not package:
        return find_spec(last) if last else None
    folders = getattr(_find(package), "submodule_search_locations", None) or ()
    found = (finder.find_spec(name) for finder in map(get_importer, folders) if finder)
    return next(filter(None, found), None)


def _read(spec: ModuleSpec) -> ParsedModule:
    # A namespace package has no file.
    path = Path(spec.origin or "")
    source = path.read_bytes() if path.is_file() else b""
    return parse(source, spec.parent or "", is_package=spec.parent == spec.name)


def _libraries(spec: ModuleSpec) -> set[tuple[str, str]]:
    """The installed libraries that hold a module. An editable install holds none of its own."""
    if _top(spec.name) == "tipi" or not spec.origin:
        return set()
    releases = map(_release, _installed().get(_top(spec.name), ()))
    return {
        (name, version)
        for name, version, folder in releases
        if spec.origin.startswith(str(folder / _top(spec.name)))
    }


@cache
def _release(name: str) -> tuple[str, str, Path]:
    """A library's name, its version, and the folder that it is installed in."""
    library = metadata.distribution(name)
    version = library.version
    # What is installed from a folder or a repository changes under one version number.
    if hasattr(library.origin, "dir_info") or hasattr(library.origin, "vcs_info"):
        files = (file for file in library.files or () if file.suffix == ".py")
        version += repr(sorted(file.hash.value for file in files if file.hash))
    return name.lower(), version, Path(str(library.locate_file("")))


def _top(module: str) -> str:
    return module.partition(".")[0]
