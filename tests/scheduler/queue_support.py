"""Many runs of one profile, each of which does what its story says."""

from foundry_git import Store
from tests.engine.support import Driver, check, effect, lines, work
from tests.helpers import step

#: The story is a shell command. On a conflict it keeps both sides; after a failed test, it mends.
AGENT = work(
    """echo "$GIT_FOUNDRY_RUN" >> "$WORLD/calls"
    if grep -qs conflict "$GIT_FOUNDRY_FEEDBACK"; then sed -i -E '/^(<{7}|={7}|>{7})/d' *.txt
    elif test -s "$GIT_FOUNDRY_FEEDBACK"; then
        rm -f "$GIT_FOUNDRY_RUN.bad"; touch "$GIT_FOUNDRY_RUN.mended"
    else sh "$GIT_FOUNDRY_STORY"; fi"""
)
#: It fails where two files are named *.bad, so each run passes alone.
TESTED = """echo "$GIT_FOUNDRY_RUN $(git rev-parse 'HEAD^{tree}')" >> "$WORLD/tested"
    test "$(ls | grep -c '[.]bad$')" -lt 2"""
TEST = check(TESTED, repair="work")
CARRY = step("review", "checkpoint", carry=True, repair="work")
DEPLOY = effect(
    'echo "$GIT_FOUNDRY_RUN" >> "$WORLD/deployed"',
    probe='grep -qsx "$GIT_FOUNDRY_RUN" "$WORLD/deployed" || exit 10',
)
NUMBERS = "".join(f"{n}\n" for n in range(1, 41))


def start(project, name, story=None, *, approve=True, **options):
    run = Driver(project, name)
    run.seal(story or f"touch {name}", **options)
    if run.resume().request and approve:
        run.approve()
    return run


def land(project, *names, **options):
    """What became of each run: its status, or its error's code."""
    with Store.open(project.path) as store:
        results = store.land(names, **{"jobs": 4} | options)
    return {name: getattr(one, "code", None) or one.status for name, one in results.items()}


def landed(repo):
    """The runs on main, the first to land first."""
    trailers = "--format=%(trailers:key=Foundry-Run,valueonly)"
    return repo.git("log", "--reverse", "--first-parent", trailers, "main").split()


def check_main(project, world, remote=None):
    """Each run landed once, on a tree that it was tested on, and verifies."""
    repo, tested = remote or project, lines(world / "tested")
    assert len(landed(repo)) == len(set(landed(repo)))
    rows = repo.git("log", "--format=%H %T %(trailers:key=Foundry-Run,valueonly)", "main")
    with Store.open(project.path) as store:
        for commit, tree, *run in map(str.split, filter(None, rows.split("\n"))):
            if run:
                assert f"{run[0]} {tree}" in tested
                (finding,) = store.verify(commit, remote=remote and "origin").commits
                assert finding.verdict == "verified", finding
        assert store.fsck().problems == []
