"""A forge, which takes pushes to the branch of a run's pull request, and merges it into main."""

from tests.landing.file_forge import FileForge
from tests.stateful import profiles
from tests.stateful.violation import require

WAYS = ("merge", "squash", "fast-forward", "rebase")


def merge(world, run, way):
    """False if it has a conflict, nothing to merge, or a failing check."""
    name, tip = world.pull_requests.get(run, (None, None))
    if tip is None or not (name == "origin" or world.can_edit()):
        return False
    repo, main, pulls = world.repos[name], world.tip(name), FileForge(world.folder)
    if pulls.has(run) and not pulls.is_open(run):
        return False
    tree, *conflicts = repo.git("merge-tree", "--write-tree", main, tip, check=False).split("\n")
    if conflicts or not tree or not _passes(world, repo, main, tip, tree):
        return False
    if way == "fast-forward" and repo.git("rev-parse", f"{tip}~") == main:
        commit = tip
    elif way == "rebase" and (rebased := _rebased(repo, main, tip, tree)):
        commit = rebased
    elif way == "merge":
        commit = repo.git("commit-tree", tree, "-p", main, "-p", tip, "-m", f"Merge {run}")
    else:
        message = repo.git("show", "-s", "--format=%B", tip)
        commit = repo.git("commit-tree", tree, "-p", main, input=f"Squash {run}\n\n{message}\n")
    if name == "origin":
        repo.git("update-ref", "refs/heads/main", commit, main)
    else:
        world.belongings.make_way_for(commit)
        repo.git("merge", "-q", "--ff-only", commit)
    if pulls.has(run):  # what the run has done since its last push is too late
        pulls.note_merge(run, commit, tip)
        world.oracle.finished[run] &= world.oracle.lines(repo, tree)
    world.oracle.landed_lines |= world.oracle.lines(repo, tree)
    world.oracle.environments.landed.setdefault(run, (commit, name))
    world.transcript.append(f"    the forge merges {run} in {name} ({way})")
    world.counts["merges"] += 1
    world.sync()
    return True


def _rebased(repo, main, tip, tree):
    """Return the last of its commits, each copied onto main. None if that gives another tree."""
    top = main
    for commit in repo.git("rev-list", "--reverse", "--no-merges", f"{main}..{tip}").split():
        onto = repo.git("commit-tree", f"{top}^{{tree}}", "-p", f"{commit}~", "-m", "Stand-in")
        made = repo.git("merge-tree", "--write-tree", onto, commit, check=False).split("\n")[0]
        message = repo.git("show", "-s", "--format=%B", commit)
        top = repo.git("commit-tree", made, "-p", top, input=message)
    return top if repo.git("rev-parse", f"{top}^{{tree}}") == tree else None


def push(world, run, what):
    """A teammate merges main into the branch, or adds a line to a.txt or to a file of their own."""
    repo, main, ref = world.repos["origin"], world.tip("origin"), f"refs/heads/foundry/{run}"
    tip = repo.git("rev-parse", ref)
    if what == "main":
        tree, *conflicts = repo.git("merge-tree", "--write-tree", tip, main, check=False).split(
            "\n"
        )
        if conflicts or repo.git("merge-base", tip, main) == main:
            return
        parents = ["-p", tip, "-p", main]
        # If main then drops those commits, they are the branch's own, as with plain Git.
        world.oracle.remove(run, world.oracle.lines(repo, tip) - world.oracle.lines(repo, tree))
    else:
        world.edits += 1
        line = f"line-{world.oracle.stories[run]}-pushed-{world.edits}"
        path = what if what.endswith(".txt") else f"pushed-{world.edits}.txt"
        text = repo.git("show", f"{tip}:{path}", check=False)
        blob = repo.git("hash-object", "-w", "--stdin", input=f"{text}\n{line}\n".lstrip())
        rows = [row for row in repo.git("ls-tree", tip).split("\n") if row.split("\t")[1] != path]
        tree = repo.git("mktree", input="\n".join([*rows, f"100644 blob {blob}\t{path}\n"]))
        parents = ["-p", tip]
        world.pushed_lines[run].add(line)
    commit = repo.git("commit-tree", tree, *parents, "-m", f"A teammate adds {what}")
    repo.git("update-ref", ref, commit, tip)
    world.note_push(run, commit)
    world.counts["pushes to pull requests"] += 1


def check_kept(world, run, tip):
    """Whatever the run puts on its branch has each line that a teammate has pushed there."""
    lines = world.oracle.lines(world.repos["origin"], tip) if world.pushed_lines[run] else set()
    lost = world.pushed_lines[run] - lines - world.oracle.removed[world.oracle.stories[run]]
    require(not lost, "a teammate's push overwritten", f"{run} lacks {sorted(lost)}")


def _passes(world, repo, main, tip, tree):
    """It asks for the present profile, and for a result with no bug in it."""
    is_stale = repo.git("diff", "--name-only", main, tip, "--", profiles.PATH)
    is_empty = tree == repo.git("rev-parse", f"{main}^{{tree}}")
    is_buggy = profiles.is_buggy(world.oracle.lines(repo, tree))
    return not (is_stale or is_empty or is_buggy or profiles.has_wrong_needs(repo, tree))
