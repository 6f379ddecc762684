"""Runs a script or a module as `python` would, under `accelerate` with all its children, and reports on stderr."""

import argparse
import atexit
import builtins
import importlib.metadata
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from .. import _environment
from . import startup

_LOADED_ONCE = ("__main__", "torch", "torch_mma")  # a second copy could not register its ops


def run_program(argv: Sequence[str], is_module: bool, options: argparse.Namespace) -> None:
    """The context is never left, since the program's threads and exit handlers outlive this call."""
    report = _environment.SWITCH.turn_on(options)
    _reach_children(options)
    sys.argv[:] = argv
    try:
        module, code = _load_module(argv[0]) if is_module else _load_script(argv[0])
        atexit.register(_environment.show, report, os.getpid())  # handlers run in reverse, so after the program's own
        # runpy would put the old __main__ back on return, while threads may still pickle the program's functions.
        vars(module).update(__name__="__main__", __builtins__=builtins)
        sys.modules["__main__"] = module
        exec(code, vars(module))
    except BaseException as error:
        # The interpreter gives the exit status. Only its traceback must change, to begin in the program.
        hook = sys.excepthook
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith((__file__, "<frozen ")):
            frames = frames.tb_next
        sys.excepthook = lambda kind, value, _: hook(kind, value.with_traceback(frames), frames)
        raise


def _reach_children(options: argparse.Namespace) -> None:
    _environment.set_variable(options)
    folder, path = startup.__path__[0], os.environ.get("PYTHONPATH", "")
    if not _has_entry_point() and folder not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = folder + os.pathsep + path if path else folder


def _has_entry_point() -> bool:
    """Whether a child's torch will call it. The current folder may not be on the child's path."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return False
    installed = importlib.metadata.distributions(name="torch_mma", path=[x for x in sys.path if x != os.getcwd()])
    return any(x.entry_points.select(group="torch.backends") for x in installed)


def _load_script(name: str) -> tuple[ModuleType, CodeType]:
    path = os.path.abspath(name)
    has_own_entry = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if has_own_entry:  # `python -m` put the working folder first
        del sys.path[0]
    archive = pkgutil.get_importer(path)  # if it is a folder or a zip file
    if archive:
        sys.path.insert(0, path)
    elif has_own_entry:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    _forget_shadowed_modules()
    if archive:
        return _load(archive.find_spec("__main__"), f"{name!r} has no __main__.py")
    module = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __cached__=None)
    try:
        source = loader.get_data(path)
    except OSError as error:
        print(f"torch_mma: cannot open the script {name!r}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
    return module, compile(source, path, "exec")


def _forget_shadowed_modules() -> None:
    """torch has imported tqdm and much else from our sys.path. The program must get what its own sys.path holds."""
    names = list(sys.modules)  # in the order in which their imports ended
    start_up = names.index("__main__" if sys.flags.no_site else "site")
    imported_by_us = names[start_up + 1 :]
    shadowed = {name for name in imported_by_us if "." not in name and name not in _LOADED_ONCE and _is_shadowed(name)}
    for name in imported_by_us:
        if name.partition(".")[0] in shadowed:
            del sys.modules[name]


def _is_shadowed(name: str) -> bool:
    loaded = getattr(sys.modules[name], "__spec__", None)
    if loaded is None or not loaded.has_location:  # built-in and frozen modules come before sys.path
        return False
    found = PathFinder.find_spec(name)
    if found is None or found.origin is None:
        return False
    return os.path.realpath(found.origin) != os.path.realpath(loaded.origin)


def _load_module(name: str) -> tuple[ModuleType, CodeType]:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # an import in one of its packages failed
            raise
        sys.exit(f"torch_mma: cannot run {name!r}: {error}")
    if spec and spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__")
    module, code = _load(spec, f"there is no Python module named {name!r}")
    sys.argv[0] = str(module.__file__)
    return module, code


def _load(spec: Any, complaint: str) -> tuple[ModuleType, CodeType]:
    code = spec and spec.loader.get_code(spec.name)
    if not code:
        sys.exit(f"torch_mma: {complaint}")
    return importlib.util.module_from_spec(spec), code
