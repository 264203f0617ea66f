"""What npm, pnpm, Yarn and Bun projects share: `package.json`, workspaces, `node_modules`."""

import re
from contextlib import suppress

from foundry_git.profile.toml_file import Table
from foundry_git.setup.projects.project import Folder, Project, table

_LOCK_FILES = {
    "pnpm": ("pnpm-lock.yaml", "pnpm-workspace.yaml"),
    "bun": ("bun.lock", "bun.lockb"),
    "yarn": ("yarn.lock", ".yarnrc.yml"),
    "npm": ("package.json",),
}
_FILES = ("*package.json", "*.npmrc", ".nvmrc", ".node-version", "*.tgz", "*.patch", "patches/")
_TESTS_NOTHING = re.compile(r"(?>((echo\b[^&;|]*|exit \d|true|:)?[\s&;]*+)*)")
# YAML by sight: the key's own line, and those below it that start no other key.
_PNPM_PACKAGES = re.compile(r"(?m)^packages *:(.*(\n(?!\w).*)*)")
# Without CI, some test runners wait for changes, and some write snapshots.
_USE_TOOLS = 'export CI=true PATH="$PWD/node_modules/.bin:$PATH"'


def manager(folder: Folder) -> tuple[str | None, str]:
    """Return the package manager, and its version if `package.json` gives that."""
    name, _, version = str(folder.json("package.json").get("packageManager")).partition("@")
    if name in _LOCK_FILES:
        return name, version
    return next((name for name, files in _LOCK_FILES.items() if folder.has(*files)), None), ""


def completed(folder: Folder, project: Project, *, test_workspaces: str) -> Project:
    """Add what is the same for every manager. `project.test` serves if there is no test script."""
    top, members = folder.json("package.json"), _workspaces(folder)
    test = test_workspaces if any(map(_has_tests, members.values())) else None
    test = f"{project.needs} run test" if _has_tests(top) else test
    if test and _tests_need_a_build(folder, top, members):
        test = f"{project.needs} run build\n{test}"
    manifests = {"package.json": top} | members
    builds = (name for name, one in manifests.items() if _builds(one, project.needs == "npm"))
    return project._replace(
        test=test or project.test,
        shows_tests=bool(test),
        keep=("**/node_modules" if members else "node_modules",),
        setup_files=(*_FILES, *project.setup_files),
        builds_in=next(builds, None),
        tools=(*table(top, "dependencies"), *table(top, "devDependencies")),
        use_tools=(_USE_TOOLS,),
    )


def _has_tests(manifest: Table) -> bool:
    script = table(manifest, "scripts").get("test")
    return isinstance(script, str) and not _TESTS_NOTHING.fullmatch(script)


def _tests_need_a_build(folder: Folder, top: Table, members: dict[str, Table]) -> bool:
    """Tell whether tests import from `dist`, which no script makes before them."""
    scripts = table(top, "scripts")
    earlier = [scripts.get(name) for name in ("prepare", "pretest", "test")]
    if "build" not in scripts or "build" in str(earlier):
        return False
    if any("dist/" in str([one.get("main"), one.get("exports")]) for one in members.values()):
        return True
    imports = r"\.\./dist\b" + (r"""|['"]\.\./?['"]""" if "dist/" in str(top.get("main")) else "")
    tests = (path.relative_to(folder.path) for path in folder.path.glob("test*/*.*[jt]s"))
    return any(re.search(imports, folder.text(str(path))) for path in tests)


def _builds(manifest: Table, links_folders: bool) -> bool:
    """Tell whether installing it runs a script, or copies a folder of the project."""
    if table(manifest, "scripts").keys() & {"preinstall", "install", "postinstall"}:
        return True
    copied = re.search(r"'(file:|\.\.?/)(?![^']*\.tgz')|'injected': True", str(_versions(manifest)))
    return bool(copied) and not links_folders


def _versions(manifest: Table) -> list[object]:
    return [value for key, value in manifest.items() if "dependencies" in key.lower()]


def _workspaces(folder: Folder) -> dict[str, Table]:
    """Return the manifests of the workspace's packages, by path."""
    listed = folder.json("package.json").get("workspaces")
    listed = listed.get("packages") if isinstance(listed, dict) else listed
    patterns = listed if isinstance(listed, list) else []
    if packages := _PNPM_PACKAGES.search(folder.text("pnpm-workspace.yaml")):
        patterns = re.findall(r"[\w.@*!][^\s,'\"\]]*", re.sub("#.*", "", packages[1]))
    found, left_out = set[str](), set[str]()
    for pattern in map(str, patterns):
        with suppress(ValueError, NotImplementedError, OSError):  # the manager will say why
            paths = folder.path.glob(f"{pattern.removeprefix('!')}/package.json")
            names = (str(path.relative_to(folder.path)) for path in paths)
            (left_out if pattern.startswith("!") else found).update(names)
    members = (name for name in sorted(found - left_out) if "node_modules/" not in name)
    return {name: folder.json(name) for name in members}
