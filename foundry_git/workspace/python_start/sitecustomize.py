"""Make a step's Python import from the workspace what it would import from the user's checkout.

This folder is first on a step's PYTHONPATH, so any Python 3 runs this file as it starts, after
it has read the `.pth` files of editable installs. It must import nothing of Foundry's.
"""

import os
import sys


def _moved(path: str) -> str:
    """Return the workspace's path for one among the checkout's sources; any other as it is."""
    real = os.path.join(os.path.realpath(path), "")
    checkout = _holder(real)
    if not os.path.isabs(path) or checkout not in _checkouts:
        return path
    name = real[len(checkout) : -1] or "."
    if "site-packages" in name.split(os.sep):
        return path
    moved = os.path.normpath(os.path.join(_workspace, name))
    return moved if os.path.exists(moved) or _is_tracked(checkout, name) else path


def _holder(real: str) -> str:
    """Return the innermost known folder that holds the path."""
    known = [os.path.join(os.path.realpath(one), "") for one in (sys.prefix, sys.base_prefix)]
    known += [_workspace, *_checkouts]
    return max((folder for folder in known if real.startswith(folder)), key=len, default="")


def _is_tracked(checkout: str, name: str) -> bool:
    """Tell code that the candidate has removed from ignored dependencies, which stay in use."""
    import subprocess

    env = {key: value for key, value in os.environ.items() if key not in _GIT_PLACES}
    words = ["git", "-C", checkout, "--literal-pathspecs", "ls-files", "--", name]
    try:
        return bool(subprocess.check_output(words, env=env, stderr=subprocess.DEVNULL))
    except (OSError, subprocess.CalledProcessError):
        return True


def _redirect(finder: object) -> None:
    """Make an import hook, as setuptools and hatchling install one, answer with moved paths."""
    find = getattr(finder, "find_spec", None)

    def find_spec(name: str, *args: object, **keys: object) -> object:
        spec = find(name, *args, **keys) if find else None
        if not (spec and spec.has_location) or _moved(spec.origin) == spec.origin:
            return spec
        from importlib.util import spec_from_file_location

        path = _moved(spec.origin)
        return spec_from_file_location(name, path) if os.path.exists(path) else None

    if find and not getattr(finder, "__module__", "").startswith("_frozen_importlib"):
        try:  # noqa: SIM105 (contextlib would slow every start)
            setattr(finder, "find_spec", find_spec)  # noqa: B010
        except (AttributeError, TypeError):
            pass


def _run_the_hidden_one() -> None:
    """Import the `sitecustomize` that Python would have found without this folder."""
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_GIT_PLACES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_folders = os.environ.get("GIT_FOUNDRY_PYTHON_SOURCES", "").split("\n")
_workspace, *_checkouts = [os.path.join(folder, "") for folder in _folders]
sys.path[:] = [_moved(entry) for entry in sys.path if entry != os.path.dirname(__file__)]
for _finder in sys.meta_path:
    _redirect(_finder)
for _name, _module in list(sys.modules.items()):
    if _name.startswith("__editable__"):  # setuptools lists namespace packages apart
        for _paths in getattr(_module, "NAMESPACES", {}).values():
            _paths[:] = map(_moved, _paths)
        for _package, _path in getattr(_module, "MAPPING", {}).items():
            _module.MAPPING[_package] = _moved(_path)
_run_the_hidden_one()
