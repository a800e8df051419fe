"""Tells when the program has imported a framework, and never imports one.

`sitecustomize` loads this file into every Python of a command, whatever its version. So it imports
only what Python has loaded by then, and quotes its annotations.
"""

import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

FRAMEWORKS = ("torch", "keras", "tf_keras")


def _may_import_a_framework(name: str) -> bool:
    """Attaching uses these modules, so it has to wait while one of them is half imported."""
    return name in FRAMEWORKS or name == "tensorflow" or name.startswith("tb_layerstats.")


class ImportHook:
    """Calls `on_import` once for each framework, as soon as its import is complete."""

    def __init__(self, on_import: "Callable[[str], object]") -> None:
        self._on_import, self._awaited = on_import, list(FRAMEWORKS)
        self._imported: list[str] = []
        self._searches: set[tuple[int, str]] = set()
        self._importing_threads: set[int] = set()

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        self._imported += [name for name in FRAMEWORKS if sys.modules.get(name)]
        self.run_import(lambda: None)

    def remove(self) -> None:
        self._awaited.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if not (self._awaited and _may_import_a_framework(name)):
            return None
        search = _thread.get_ident(), name
        if search in self._searches:  # Another hook of this kind is asking all the finders too.
            return None
        self._searches.add(search)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._searches.discard(search)
        if spec and hasattr(spec.loader, "exec_module"):
            loader: Any = _Loader(spec.loader, self)
            spec.loader = loader
        return spec

    def run_import(self, execute: "Callable[[], object]", name: str = "") -> None:
        thread = _thread.get_ident()
        is_outermost = thread not in self._importing_threads
        self._importing_threads.add(thread)
        try:
            execute()
            if name in self._awaited:
                self._imported.append(name)
            while is_outermost and self._imported:
                framework = self._imported.pop(0)
                if framework in self._awaited:
                    self._awaited.remove(framework)
                    self._on_import(framework)
        finally:
            if is_outermost:
                self._importing_threads.discard(thread)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: "Any", hook: ImportHook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._hook.run_import(lambda: self._loader.exec_module(module), module.__name__)
