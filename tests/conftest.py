import compileall
import gc
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import foundry_git
from tests import repository_kinds
from tests.engine.support import Driver
from tests.forges.fixtures import (
    certificate,
    gitea_server,
    gitea_site,
    github_description,
    github_site,
    gitlab_site,
)
from tests.helpers import FULL, Project
from tests.store.support import runs, spawn, store

__all__ = ["runs", "spawn", "store"]
__all__ += ["certificate", "gitea_server", "github_description"]
__all__ += ["gitea_site", "github_site", "gitlab_site"]
_FORGES = ("GH_", "GITHUB_", "GL_", "GLAB_", "GITLAB_", "CI_", "GITEA_", "OAUTH_TOKEN")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """A path or a test id on the command line runs all that it names, slow or not, unless -m."""
    typed = (*config.invocation_params.args, *os.environ.get("PYTEST_ADDOPTS", "").split())
    chose_markers = any(re.match(r"-[qvxsl]*m", str(word)) for word in typed)
    if config.args_source is config.ArgsSource.ARGS and not chose_markers:
        config.option.markexpr = ""
    _prefer_memory()
    if FULL:  # a full sweep can take longer than `faulthandler_timeout`
        config.pluginmanager.set_blocked("faulthandler")


def _prefer_memory(folder="/dev/shm"):
    """Syncs cost nothing there. The tests of syncs use strace, or a disk image of their own."""
    if "TMPDIR" not in os.environ and os.access(folder, os.W_OK):
        space = os.statvfs(folder)
        if space.f_bavail * space.f_frsize > 8 * 2**30 and not space.f_flag & os.ST_NOEXEC:
            os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", folder)


def pytest_sessionstart(session):
    """Under PYTHONDONTWRITEBYTECODE, every `git-foundry` would compile the package anew."""
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(Path(foundry_git.__file__).parent, quiet=2)


def pytest_collection_finish():
    """Keep the garbage collector from walking every module and test again and again."""
    gc.freeze()


def isolate(monkeypatch, home):
    """No test sees the user's home, Git configuration, identity, forges or terminal settings."""
    for name in list(os.environ):
        if name.startswith(("GIT_", "XDG_", "SSH_", *_FORGES)) or name in (
            "CI",
            "NO_COLOR",
        ):
            monkeypatch.delenv(name)
    (home / ".gitconfig").write_text(
        "[user]\nname = Test User\nemail = test@example.com\n"
        "[init]\ndefaultBranch = main\n[gc]\nauto = 0\n[maintenance]\nauto = false\n"
    )
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / ".cache"))  # or workspaces go to /var/tmp
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    if kind := os.environ.get("FOUNDRY_TEST_REPOSITORY"):
        repository_kinds.use(kind, monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def isolated_session(tmp_path_factory):
    """The same for fixtures that outlive one test."""
    # A background job inherits these as ignored, and would hand that on to the commands under test.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, tmp_path_factory.mktemp("home"))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    isolate(monkeypatch, home)
    return home


@pytest.fixture(params=repository_kinds.KINDS)
def kind(request, isolated, monkeypatch):
    """Each kind of repository in turn. Ask for it before `project`."""
    repository_kinds.use(request.param, monkeypatch)
    return request.param


@pytest.fixture
def project(tmp_path):
    """A repository on main with one commit. Give it a profile with `project.profile(...)`."""
    return Project.create(tmp_path / "project")


@pytest.fixture
def background():
    """Start `git-foundry` processes that end with the test, even suspended ones."""
    started = []

    def start(project, *args, **options):
        started.append(project.start(*args, **options))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def driver(project):
    return Driver(project)


@pytest.fixture
def world(tmp_path, monkeypatch):
    """A folder outside the repository, which commands know as $WORLD."""
    path = tmp_path / "world"
    path.mkdir()
    monkeypatch.setenv("WORLD", str(path))
    return path
