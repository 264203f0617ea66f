"""A test imports the candidate, whatever leads the user's own Python to their checkout."""

import os
import subprocess
import sys

import pytest

from foundry_git.setup.starter_profile import starter_profile
from tests.engine.support import check, work
from tests.profile.sources import plan_of

PYPROJECT = "[project]\nname = 'app'\nversion = '1'\n"
IMPORT = "python -c 'import app'"


@pytest.mark.parametrize("folder", [".", "src"])
@pytest.mark.parametrize("change", ["echo 'raise SystemExit(1)' > {}/app.py", "git rm {}/app.py"])
def test_pythonpath_leads_to_the_workspace(project, driver, monkeypatch, folder, change):
    project.commit({f"{folder}/app.py": ""})
    monkeypatch.setenv("PYTHONPATH", str(project.path / folder))
    steps = work(f"{IMPORT} && {change.format(folder)}"), check(f"cd /; {IMPORT}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    assert "'test' failed" in driver.stops("STEP_FAILED", *steps).message


def test_pythonpath_still_leads_to_ignored_dependencies(project, driver, monkeypatch):
    project.commit({".gitignore": "vendor/\n"})
    project.write({"vendor/app.py": ""})
    monkeypatch.setenv("PYTHONPATH", str(project.path / "vendor"))
    assert driver.run(check(IMPORT)).status == "succeeded"


#: How each kind of editable install leads to `SRC`: by a path, or by an import hook.
INSTALLS = {
    "path": "SRC",
    "hook": "import sys; sys.path.append('TOOLS'); from editables.redirector import "
    "RedirectingFinder as F; F.install(); F.map_module('app', 'SRC/app/__init__.py')",
}


@pytest.fixture
def own_env(tmp_path):
    """The user's own environment: its Python, which is not on PATH, and its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [site] = (tmp_path / "env").glob("lib/*/site-packages")
    return f"{tmp_path}/env/bin/python -B", site


@pytest.mark.parametrize("kind", INSTALLS)
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("echo 'print(\"candidate\")' > py/src/app/part.py", b"candidate\n"),
        ("rm py/src/app/part.py", b"No module named 'app.part'\n"),
        ("rm -r py/src", b"No module named 'app'\n"),
    ],
)
def test_an_editable_install_leads_to_the_workspace(project, driver, own_env, kind, change, said):
    (python, site), tools = own_env, pytest.importorskip("editables").__path__[0]
    files = {"py/src/app/__init__.py": "", "py/src/app/part.py": "print('checkout')"}
    project.commit({"py/pyproject.toml": PYPROJECT, **files})
    line = INSTALLS[kind].replace("SRC", str(project.path / "py/src"))
    (site / "app.pth").write_text(line.replace("TOOLS", os.path.dirname(tools)))
    driver.run(work(change), check(f"cd /; {python} -c 'import app.part' || true"))
    assert driver.log("test").endswith(said)


def test_ignored_dependencies_and_the_users_sitecustomize_stay(project, driver, own_env):
    python, site = own_env
    project.commit({"pyproject.toml": PYPROJECT, ".gitignore": "vendor/\n"})
    project.write({"vendor/dep.py": "print('dep')", "vendor/sitecustomize.py": "print('mine')"})
    (site / "dep.pth").write_text(str(project.path / "vendor"))
    driver.run(check(f"{python} -c 'import dep'"))
    assert driver.log("test").endswith(b"dep\n")
    assert driver.log("test").startswith(subprocess.check_output(f"{python} -c ''", shell=True))


@pytest.mark.parametrize(
    ("folder", "files", "test"),
    [
        ("src", {"pyproject.toml": PYPROJECT}, "runner"),
        (".", {"setup.py": ""}, "true && runner"),
        ("src", {"pyproject.toml": PYPROJECT, "uv.lock": ""}, "runner"),
        ("src", {"pyproject.toml": PYPROJECT, "Makefile": "test:\n\trunner\n"}, None),
        ("a b/src", {"a b/pyproject.toml": PYPROJECT}, "runner"),
    ],
)
def test_what_init_writes_gets_past_an_editable_install(project, tmp_path, folder, files, test):
    """`runner` stands for a tool that only the user's own environment has."""
    project.commit({f"{folder}/app.py": "print('checkout')", **files})
    env, workspace = tmp_path / "env", tmp_path / "workspace"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", env], check=True)
    [site] = env.glob("lib/*/site-packages")
    (site / "app.pth").write_text(str(project.path / folder))
    (env / "bin/runner").write_text(f"#!{env}/bin/python\nimport app\n")
    (env / "bin/runner").chmod(0o755)
    (env / "bin/make").write_text("#!/bin/sh\nrunner\n")
    (env / "bin/make").chmod(0o755)
    project.git("worktree", "add", "--detach", workspace)
    (workspace / folder / "app.py").write_text("print('candidate')")

    plan = plan_of(starter_profile(project.path, agent="claude", test=test).text)
    active = os.environ | {"VIRTUAL_ENV": str(env), "PATH": f"{env}/bin:{os.environ['PATH']}"}
    printed = subprocess.check_output(plan.step("test").run, shell=True, cwd=workspace, env=active)
    assert printed == b"candidate\n"


def test_what_init_writes_finds_the_tools_that_its_setup_installed(project):
    project.write({"pyproject.toml": PYPROJECT, ".venv/bin/pytest": "#!/bin/sh\necho ours\n"})
    (project.path / ".venv/bin/pytest").chmod(0o755)
    plan = plan_of(starter_profile(project.path, agent="claude", test="pytest -q").text)
    assert subprocess.check_output(plan.step("test").run, shell=True, cwd=project.path) == b"ours\n"
