from foundry_git.git.repo import Repo
from foundry_git.review.diffs import Diff
from foundry_git.review.warnings import Scripts
from tests.review.support import propose

UNCHANGED = {
    "release.sh": '# not src/app.py\n. "$(dirname "$0")/lib/common.sh"\nsh release.sh\n',
    "Makefile": "ship:\n\t@sh release.sh\n",
    "package.json": '{"main": "src/app.py", "scripts": {"ship": "node tools/ship.js"}}',
}
CHANGED = (
    "lib/common.sh",
    "tools/ship.js",
    "tools/bump.py",
    "src/app.py",
    "data.csv",
    "my scripts/go.sh",
    "tests/conftest.py",
)
LEADS_TO = {
    "./lib/common.sh --now": ["lib/common.sh"],
    "cd tools && node ship.js": ["tools/ship.js"],
    'sh "$ROOT/lib/common.sh"': ["lib/common.sh"],
    "sh 'my scripts/go.sh'": ["my scripts/go.sh"],
    "python -m tools.bump": ["tools/bump.py"],
    "for f in lib/*; do sh $f; done": ["lib/common.sh"],
    "cat lib/common.sh | sh": ["lib/common.sh"],
    "grep -v '#' lib/common.sh | sh": ["lib/common.sh"],
    "sh release.sh": ["lib/common.sh"],
    "make ship": ["lib/common.sh"],
    "npm run ship": ["tools/ship.js"],
    "uv run pytest -q": ["tests/conftest.py"],
    "grep -q x src/app.py && ruff check src/app.py": [],
    "upload data.csv; find . -name '*.py'; sh uncommon.sh": [],
}


def test_a_command_leads_to_the_changed_files_that_it_runs_and_to_no_others(project):
    base = project.commit(UNCHANGED)
    candidate = propose(project, dict.fromkeys(CHANGED, "new\n"))
    repo = Repo(project.path)
    scripts = Scripts(repo, candidate, Diff(repo, base, candidate).files)
    assert {command: scripts.run_by(command) for command in LEADS_TO} == LEADS_TO
