"""Python imports this as it starts, since `run` and `auto` put its folder on PYTHONPATH.

It imports nothing of the package until the program has imported a framework. Any Python that a
command starts will read it, so it keeps to syntax that all of them know.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_LEDGER = os.environ.get("TB_LAYERSTATS_LEDGER")


def _note_python(problem):
    # type: (str) -> bool
    """Writes what `Ledger.pythons` and `Ledger.failures` read. Returns whether that is news."""
    kind = "failed-" if problem else "python-"
    path = os.path.join(_LEDGER or "", kind + sys.executable.replace(os.sep, "%")[-200:])
    try:
        with open(path, "x", encoding="utf-8", errors="replace") as file:
            file.write("\n".join([sys.executable, problem or _missing_package()]))
    except OSError:
        return False
    return True


def _missing_package():
    # type: () -> str
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    is_found = any(finder.find_spec("tb_layerstats", None) for finder in finders)
    return "" if is_found else "it is not installed there"


def _attach(framework):
    # type: (str) -> None
    try:
        from tb_layerstats.attach.process import attach_to_command

        attach_to_command(framework)
    except Exception as error:
        # Training may take days, so this cannot wait for the command's end.
        if _note_python(": ".join([type(error).__name__, str(error)])) and sys.stderr:
            words = ["tb_layerstats: Nothing is recorded in", sys.executable, "(" + str(error)]
            sys.stderr.write(" ".join(words) + "). Install tb-layerstats-slim there.\n")


def _await_frameworks():
    # type: () -> None
    _note_python("")
    # Importing it by name would import the package, which this Python may not have.
    from importlib.machinery import SourceFileLoader

    imports = type(sys)("_tb_layerstats_imports")
    path = os.path.join(os.path.dirname(_HERE), "imports.py")
    SourceFileLoader(imports.__name__, path).exec_module(imports)
    imports.ImportHook(_attach).install()


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if _LEDGER and sys.version_info >= (3, 6):
    try:  # noqa: SIM105
        _await_frameworks()
    except Exception:  # The command will say that nothing was recorded.
        pass

# This makes way for the module that Python would have found. If there is none, `site` expects
# the ImportError. The name keeps this module's globals alive in Python 2.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
