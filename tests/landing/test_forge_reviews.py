"""What a run does with its pull request, through the real `gh` and a stub of GitHub."""

import pytest

from foundry_git import Store
from foundry_git.git.remote import Remote
from foundry_git.git.remote_refs import remembering
from foundry_git.git.repo import Repo
from tests.engine.support import LAND, Driver, check, effect, lines, statuses, work
from tests.helpers import step

pytestmark = pytest.mark.slow

#: The story is a shell command, and so is each line of feedback that starts with "$ ".
AGENT = work(
    """echo "$GIT_FOUNDRY_RUN" >> "$WORLD/calls"; cat "$GIT_FOUNDRY_FEEDBACK" >> "$WORLD/told"
    if grep -qs conflict "$GIT_FOUNDRY_FEEDBACK"; then sed -i -E '/^(<{7}|={7}|>{7})/d' *.txt
    elif test -s "$GIT_FOUNDRY_FEEDBACK"; then sed -n 's/^[$] //p' "$GIT_FOUNDRY_FEEDBACK" | sh
    else sh "$GIT_FOUNDRY_STORY"; fi"""
)
TEST = check('echo x >> "$WORLD/tests"; ! test -e bug')
PROPOSE = LAND | {"branch": "foundry/{run}", "mergedInto": "main", "forge": "github"}
RELEASE = effect('git rev-parse HEAD >> "$WORLD/released"')


@pytest.fixture
def site(github_site, world):
    return github_site


def propose(site, *steps, story="echo two >> app.txt", name="r", **options):
    """Start a shared run, under a profile of those steps if main has none yet."""
    if not (site.project.path / ".foundry").exists():
        site.project.profile(*steps or (AGENT, TEST, PROPOSE, RELEASE))
        site.project.git("push", "-q", "origin", "main")
    run = Driver(site.project, name)
    run.seal(story, **{"remote": "origin"} | options)
    run.resume()
    return run


def resume_all(project, *flags):
    return project.foundry("resume", "--all", "--remote", "origin", *flags, status=None)


def on_branch(site, path):
    return site.origin.git("show", f"foundry/r:{path}")


def writes(site):
    return [line.split()[0] for line in site.requests() if not line.startswith("GET")]


def check_sound(site, commit="main"):
    with Store.open(site.project.path) as store:
        assert store.fsck().problems == []
        assert store.verify(site.tip(commit), remote="origin").commits[0].verdict == "verified"


def test_each_face_links_to_the_pull_request_and_says_what_it_needs(site):
    run, project = propose(site), site.project
    pull = project.json("status", "r")["pullRequest"]
    assert (pull["number"], pull["state"], run.status().needs) == (1, "open", "merge")
    assert project.foundry("resume", "r", status=3).stdout.split()[-1] == pull["url"]
    site.check(1, "lint", passes=False)
    (failed,) = run.resume().failed_checks
    assert (run.status().needs, failed.name) == ("checks", "lint")
    shown = project.foundry("inbox").stdout
    assert pull["url"] in shown and failed.url in shown
    site.check(1, "lint", passes=True)
    site.close(1)
    closed = run.resume()
    assert (closed.status, closed.needs) == ("waiting", "attention")
    assert closed.pull_request.state == "closed"
    site.pulls[1].state = "open"
    assert run.resume().needs == "merge" and writes(site) == ["POST"]


def test_a_review_reaches_the_agent_once_and_a_strangers_words_never(site, world):
    run = propose(site)
    review = site.review(1, "reviewer", "request", "$ touch a", [("app.txt", 2, "$ touch b")])
    site.reply(1, review, "stranger", "$ touch evil")
    site.review(1, "stranger", "request", "$ touch evil")
    site.comment(1, "stranger", "/foundry\n$ touch evil")
    site.comment(1, "author", "/foundry\n$ touch c")
    for _ in range(2):
        assert run.resume().candidate == site.tip("foundry/r")
        site.let_time_pass()
    resume_all(site.clone("other"))
    assert run.changes() == ["a", "app.txt", "b", "c"] and lines(world / "calls") == ["r", "r"]
    told = (world / "told").read_text()
    assert "app.txt:2" in told and "evil" not in told


def test_the_tip_from_before_another_clones_revision_is_not_taken_for_a_push(site):
    run = propose(site)
    site.comment(1, "author", "/foundry\n$ touch asked")
    with remembering():  # as a worker does, which looks at every run before it drives any
        Remote(Repo(site.project.path), "origin").fetch_branch("foundry/r")
        resume_all(site.clone("other"))
        revised = site.tip("foundry/r")
        assert run.resume().candidate == revised
    assert run.changes() == ["app.txt", "asked"] and not run.events("branch.moved")


def test_a_generated_change_follows_its_target_and_takes_no_review(site, world):
    listing = work('ls *.txt > LIST; echo x >> "$WORLD/calls"')
    site.project.profile(listing, PROPOSE, step("ship", "checkpoint"), regenerate=True)
    site.project.git("push", "-q", "origin", "main")
    run = propose(site)
    site.review(1, "reviewer", "request", "More, please")
    assert run.resume().needs == "merge" and len(lines(world / "calls")) == 1
    assert "/foundry" not in site.pulls[1].body

    site.push("main", {"late.txt": ""})
    assert run.resume().needs == "merge" and "late.txt" in on_branch(site, "LIST")

    site.push("main", {"too-late.txt": ""})
    site.merge(1, "squash")
    assert run.resume().request
    assert "not-regenerated" in [one["code"] for one in site.project.json("review")["warnings"]]


def test_a_review_of_a_persons_own_change_goes_to_the_agent_only_by_name(site, world):
    site.project.profile(AGENT, TEST, PROPOSE)
    site.project.git("push", "-q", "origin", "main")
    mine = site.push("topic", {"mine": ""})
    run = propose(site, story=None, source=mine)
    site.review(1, "reviewer", "request", "$ touch a")
    assert run.resume().needs == "merge" and lines(world / "calls") == []
    site.comment(1, "reviewer", "/foundry\n$ touch b")
    run.resume()
    assert run.changes() == ["b", "mine"]


def test_the_agents_question_is_asked_and_answered_on_the_pull_request(site, world):
    run = propose(site)
    site.comment(1, "reviewer", '/foundry\n$ echo "Which one?" > "$GIT_FOUNDRY_QUESTION"')
    assert run.resume().needs == "answer" and "Which one?" in site.pulls[1].body
    site.comment(1, "reviewer", "/foundry The second")
    resume_all(site.project)
    assert "The second" in (world / "told").read_text()


def test_a_push_is_tested_and_the_branch_stays_until_the_run_has_more(site, world):
    run = propose(site, AGENT, TEST, PROPOSE | {"rebase": True}, RELEASE)
    theirs = site.push("foundry/r", {"theirs": ""})
    site.push("main", {"moved": ""})
    assert statuses(run.resume())["test"] == ("succeeded", 2)
    assert site.tip("foundry/r") == theirs and run.changes() == ["app.txt", "theirs"]
    site.review(1, "reviewer", "request", "$ touch ours")
    assert run.resume().candidate == site.tip("foundry/r")
    assert run.changes() == ["app.txt", "ours", "theirs"]
    site.merge(1, "squash")
    assert run.resume().status == "succeeded" and site.tip("foundry/r") == ""
    assert lines(world / "released") == [site.tip("main")]
    check_sound(site)


@pytest.mark.parametrize("how", ["merge", "rebase"])
def test_a_branch_that_a_teammate_brought_up_to_date_moves_the_base(site, world, how):
    run, main = propose(site), site.push("main", {"app.txt": "one\nother\n"})
    other = site.clone("other", "--branch=foundry/r")
    other.git(how, "-Xtheirs" if how == "rebase" else "-Xours", "origin/main")
    theirs = other.commit({"app.txt": "one\nother\ntwo\n"})
    other.git("push", "-q", "--force")
    resume_all(site.clone("ci", "--depth=1"))
    assert (run.resume().base, run.changes()) == (main, ["app.txt"])
    assert (site.tip("foundry/r"), lines(world / "calls")) == (theirs, ["r"])
    site.merge(1, "merge")
    assert statuses(run.resume())["test"] == ("succeeded", 2)
    check_sound(site)


@pytest.mark.parametrize("theirs", [{"theirs": ""}, {"app.txt": "one\ntwo\ntheirs\n"}])
def test_a_push_while_the_agent_works_is_merged_with_its_work(site, theirs):
    run, other = propose(site), site.clone("other", "--branch=foundry/r")
    other.commit(theirs)
    push = f"env -u GIT_DIR git -C {other.path} push -q"
    site.review(1, "reviewer", "request", f"$ echo ours >> app.txt; {push}")
    assert run.resume().candidate == site.tip("foundry/r")
    assert "ours" in on_branch(site, "app.txt") and "<<<" not in on_branch(site, "app.txt")
    assert ("theirs" in run.changes()) != ("theirs" in on_branch(site, "app.txt"))


def test_only_a_conflict_or_the_rules_cause_a_rebase(site, world):
    run = propose(site, AGENT, TEST, PROPOSE)
    first = site.tip("foundry/r")
    site.push("main", {"moved": ""})
    assert run.resume(rebase=True).candidate == first == site.tip("foundry/r")
    main = site.push("main", {"app.txt": "one\nother\n"})
    assert run.resume().base == main and on_branch(site, "app.txt") == "one\nother\ntwo"
    site.protect(up_to_date=True)
    main = site.push("main", {"moved": "again"})
    assert (run.resume().base, run.status().candidate) == (main, site.tip("foundry/r"))
    assert lines(world / "calls") == ["r", "r"]


@pytest.mark.parametrize(
    ("theirs", "status"), [({"bug": ""}, "failed"), ({".foundry/x": ""}, "blocked")]
)
def test_a_stopped_run_is_left_alone_until_its_pull_request_changes(site, world, theirs, status):
    run, project = propose(site), site.project
    site.push("foundry/r", theirs)
    resume_all(project)
    assert run.status().status == status and "has stopped" in site.pulls[1].body
    events = run.events()
    assert resume_all(project).returncode == 0 and run.events() == events
    other = site.clone("other", "--branch=foundry/r")
    other.git("reset", "-q", "--hard", "HEAD~")
    other.commit({"mended": ""})
    other.git("push", "-q", "--force")
    site.merge(1, "rebase")
    resume_all(project)
    assert run.status().status == "succeeded" and lines(world / "released") == [site.tip("main")]


def test_a_merge_ends_a_revision_that_waits_for_approval(site, world):
    review = step("review", "checkpoint", repair="work")
    run = propose(site, AGENT, TEST, review, PROPOSE, RELEASE)
    run.approve()
    run.resume()
    site.review(1, "reviewer", "request", "$ touch late")
    unmerged = run.resume().candidate
    site.merge(1, "squash")
    assert unmerged[:12] in resume_all(site.project).stderr
    assert (run.status().candidate, run.status().needs) == (site.tip("main"), "approval")
    run.approve()
    assert run.resume().status == "succeeded" and lines(world / "calls") == ["r", "r"]
    check_sound(site)


def test_the_last_of_several_rebased_commits_skips_no_test(site, world):
    run = propose(site, AGENT, TEST | {"paths": ["app.txt"]}, PROPOSE)
    site.push("foundry/r", {"notes": ""})
    site.push("main", {"moved": ""})
    site.merge(1, "rebase")
    assert statuses(run.resume())["test"] == ("succeeded", 2)
    check_sound(site)


def test_a_merge_into_another_branch_waits_until_the_target_has_it(site, world):
    run = propose(site)
    site.push("other", {"other": ""})
    site.pulls[1].target = "other"
    site.merge(1, "squash")
    assert (run.resume().needs, lines(world / "released")) == ("attention", [])
    site.origin.git("update-ref", "refs/heads/main", "other")
    assert run.resume().status == "succeeded"


def test_nothing_is_pushed_to_a_closed_pull_request_until_it_is_reopened(site, world):
    run = propose(site)
    first = site.tip("foundry/r")
    site.project.foundry("reply", "r", "-m", "$ touch late")
    site.close(1)
    said = site.project.foundry("resume", "r", status=3).stdout
    assert (run.status().needs, site.tip("foundry/r")) == ("attention", first)
    assert "--merged-as" in said and "reopened" in said
    events = run.events()
    resume_all(site.project)
    assert run.events() == events
    site.pulls[1].state = "open"
    resume_all(site.project)
    assert (run.status().needs, on_branch(site, "late")) == ("merge", "")


def test_a_push_brings_back_nothing_that_main_has_dropped(site):
    site.project.profile(AGENT, TEST, PROPOSE)
    site.project.commit({"dropped": ""})
    site.project.git("push", "-q", "origin", "main")
    run, kept = propose(site), site.project.git("rev-parse", "main~")
    site.origin.git("update-ref", "refs/heads/main", kept)
    site.push("foundry/r", {"theirs": ""})
    assert run.resume().base == kept
    assert site.origin.git("diff", "--name-only", "main", "foundry/r").split() == [
        "app.txt",
        "theirs",
    ]


def test_a_pull_request_that_a_rebase_has_emptied_is_not_waited_for(site, world):
    run = propose(site)
    site.push("main", {"app.txt": "one\ntwo\n", "more": ""})
    run.rebase()
    assert run.resume().status == "succeeded"
    assert lines(world / "released") == [site.tip("main")]


def test_a_change_that_a_review_has_taken_back_releases_nothing(site, world):
    run = propose(site)
    site.project.foundry("reply", "r", "-m", "$ echo one > app.txt")
    assert (run.resume().status, run.resume().status) == ("waiting", "waiting")
    assert site.tip("foundry/r") == site.tip("main") and not (world / "released").exists()


@pytest.mark.parametrize("is_stricter", [True, False])
def test_a_merge_onto_a_stricter_profile_ships_only_under_that_profile(site, world, is_stricter):
    run, audit = propose(site), check('touch "$WORLD/audited"', "audit")
    spelled_out = TEST | {"retries": 0}
    site.project.profile(AGENT, spelled_out, *[audit] * is_stricter, PROPOSE, RELEASE)
    site.project.git("push", "-q", "origin", "main")
    site.merge(1, "squash")
    if is_stricter:
        for _ in range(2):
            assert "changed before its merge" in run.refused("PROFILE_CHANGED", run.resume).message
        assert not (world / "released").exists()
        assert run.status().next == "git foundry fork r --replace"
        assert site.project.json("fork", "r", "--replace")["status"] == "succeeded"
    else:
        assert run.resume().status == "succeeded"
    assert (world / "audited").exists() is is_stricter
    assert lines(world / "released") == [site.tip("main")]


@pytest.mark.parametrize("dropped", ["sealed base", "later base", "profile"])
def test_another_clone_takes_up_a_merge_made_after_main_dropped_the_base(site, world, dropped):
    project, steps = site.project, (AGENT, TEST, PROPOSE, RELEASE)
    project.profile(*steps)
    project.git("push", "-q", "origin", "main")
    kept = site.tip("main")
    if dropped == "later base":
        propose(site)
    if dropped == "profile":
        project.profile(*steps, effect('touch "$WORLD/released"', "dropped"))
    project.commit({"dropped.txt": "x\n"})
    project.git("push", "-q", "origin", "main")
    if dropped == "later base":
        project.foundry("rebase", "r")
        Driver(project, "r").resume()
    else:
        propose(site)
    project.git("reset", "-q", "--hard", kept)
    project.git("push", "-q", "--force", "origin", "main")
    other = Driver(site.clone("other"), "r")
    other.refused("UNTRUSTED_PLAN", lambda: other.resume(remote="origin"))
    site.merge(1, "squash")
    if dropped == "profile":  # the merge is on record, but its plan is not that of its new base
        refusal = other.refused("UNTRUSTED_PLAN", other.resume)
        assert "foundry rebase" not in refusal.hint and not (world / "released").exists()
        assert refusal.hint.endswith("git foundry cancel r")
        assert other.project.json("cancel", "r")["status"] == "cancelled"
    else:
        assert other.resume().status == "succeeded"
        assert lines(world / "released") == [site.tip("main")]


def test_a_profile_that_changed_during_a_revision_is_not_taken_for_a_push(site):
    run = propose(site)
    site.project.foundry("reply", "r", "-m", "$ touch late")
    site.project.profile(AGENT, PROPOSE)
    site.project.git("push", "-q", "origin", "main")
    assert "git foundry rebase r" in site.project.error("resume", "r")["hint"]
    assert site.project.error("rebase", "r")["code"] == "PROFILE_CHANGED"
    assert run.status().next.startswith("git foundry fork r")


def test_a_pull_request_that_now_goes_to_another_branch_is_not_rebased(site):
    run = propose(site)
    site.push("other", {"other": ""})
    site.pulls[1].target = "other"
    first = site.tip("foundry/r")
    site.push("main", {"app.txt": "one\nother\n"})
    assert run.resume().candidate == first == site.tip("foundry/r")


def test_a_branch_that_is_pushed_to_the_target_by_hand_counts_as_merged(site, world):
    run = propose(site)
    tip = site.tip("foundry/r")
    site.origin.git("update-ref", "refs/heads/main", tip)
    site.push("main", {"later": ""})
    assert run.resume().status == "succeeded" and lines(world / "released") == [tip]


def test_a_push_that_was_taken_in_but_not_merged_keeps_its_branch(site):
    run = propose(site)
    first, theirs = site.tip("foundry/r"), site.push("foundry/r", {"theirs": ""})
    run.resume()
    site.origin.git("update-ref", "refs/heads/main", first)
    site.close(1)
    site.project.foundry("resolve", "r", "land", "--merged-as", first)
    assert (run.resume().status, site.tip("foundry/r")) == ("succeeded", theirs)


def test_a_stack_opens_each_pull_request_once_the_one_below_is_merged(site):
    propose(site)
    child = propose(site, story="touch child", name="child", after="r")
    assert (child.status().needs, list(site.pulls)) == ("parent", [1])
    site.push("foundry/r", {"theirs": ""})
    site.merge(1, "squash")
    resume_all(site.project)
    assert (child.status().base, child.changes()) == (site.tip("main"), ["child"])
    assert child.status().pull_request.number == 2


def test_an_error_of_the_forge_fails_no_run_and_holds_up_no_other(site, world):
    site.faults += [(502, {}, {"message": "Bad gateway"})] * 50
    assert "git foundry resume r" in Driver.refused("REMOTE_UNAVAILABLE", propose, site).hint
    run, later = Driver(site.project), Driver(site.project, "later")
    assert (run.status().status, run.status().needs) == ("waiting", "resume")
    assert "open its pull request" in run.status().why
    later.seal("touch later", remote="origin")
    assert resume_all(site.project).returncode == 6 and site.tip("foundry/later")
    site.faults.clear()
    resume_all(site.project)
    assert (len(site.pulls), lines(world / "calls")) == (2, ["r", "later"])


def test_an_unshared_run_opens_its_pull_request_once_it_is_shared(site):
    run = propose(site, remote=None)
    assert (run.status().needs, site.requests(), site.tip("foundry/r")) == ("merge", [], "")
    assert run.resume(remote="origin").pull_request.number == 1
    assert site.tip("foundry/r") == run.status().candidate


def test_only_a_step_that_lists_the_forges_token_gets_it(site, world, monkeypatch):
    monkeypatch.setenv("GITLAB_TOKEN", "made-up")
    show = 'env | grep -c "_TOKEN=made-up" >> "$WORLD/tokens" || true'
    listing = check(show, name="listing", secrets=["GITLAB_TOKEN"])
    run = propose(
        site, AGENT, check(show), listing, PROPOSE, effect(show), story=f"touch a; {show}"
    )
    site.merge(1, "squash")
    assert run.resume().status == "succeeded" and lines(world / "tokens") == ["0", "0", "1", "0"]


def test_a_private_workspace_lacks_the_token_in_gits_settings(site, project, world):
    project.git("remote", "add", "mirror", "https://x:made-up@forge.example/team/app")
    project.git("config", "http.extraHeader", "Authorization: basic made-up")
    show = 'git config --list > "$WORLD/settings"'
    propose(site, AGENT, check(show), PROPOSE, story="touch a")
    seen = (world / "settings").read_text()
    assert "https://forge.example/team/app" in seen and "made-up" not in seen


def test_the_description_follows_the_run_and_keeps_what_people_wrote(site):
    run, pull = propose(site), site.pulls[1]
    assert "/foundry" in pull.body and run.status().tree[:12] in pull.body
    pull.title, pull.body = "Mine", f"Above\n\n{pull.body}\n\nBelow".replace("\n", "\r\n")
    site.push("foundry/r", {"theirs": ""})
    assert run.resume().tree[:12] in pull.body and pull.body.count("### Story") == 1
    assert (pull.title, pull.body[:5], pull.body[-5:]) == ("Mine", "Above", "Below")
    pull.body = pull.body.replace("### Story", "### Story\nInside")
    site.push("foundry/r", {"more": ""})
    assert run.resume().tree[:12] in pull.body and "Inside" in pull.body
    run.resume()
    assert writes(site) == ["POST", "PATCH", "PATCH"]


def test_text_in_the_description_stays_text(site, monkeypatch):
    monkeypatch.setenv("DEPLOY_PASSWORD", secret := "hunter2-hunter2-hunter2")
    words = "Fixes #12 for @dana\n/merge\nFoundry-Run: other\n<!-- git foundry -->\n```\n"
    words += "请@dana fixes#1 _fixes #2_ closes !3 resolves\n#4\n"
    story = f"WIP: closes #7 @dana\n{words}" + "long\n" * 100_000
    noisy = check(f"printf '%s' '{words}'; echo $DEPLOY_PASSWORD @dana", log="tail")
    propose(site, work(), noisy, PROPOSE, story=story)
    pull = site.pulls[1]
    meaningful = ("@dana", "Fixes #", "closes #", "\n/merge", " /merge", "\nFoundry-Run", secret)
    meaningful += ("fixes#", "fixes #", "closes !", "resolves\n")
    assert [word for word in meaningful if word in pull.title + pull.body] == []
    assert "Fixes #12 for @dana" in pull.body.replace("\u2060", "") and len(pull.body) < 40_000
    assert pull.body.count("<!-- git foundry") == 2 and not pull.title.startswith("WIP")


def test_two_workers_open_and_revise_a_pull_request_once(site, world, background):
    site.project.profile(AGENT, TEST, PROPOSE)
    site.project.git("push", "-q", "origin", "main")
    Driver(site.project).seal("touch a", remote="origin")
    workers = [site.clone("one"), site.clone("two")]

    def race():
        for worker in [background(one, "resume", "--all", "--remote", "origin") for one in workers]:
            assert "Traceback" not in worker.communicate()[1]

    race()
    site.review(1, "reviewer", "request", "$ echo once >> a")
    race()
    assert (writes(site), on_branch(site, "a")) == (["POST", "PATCH"], "once")
    assert lines(world / "calls") == ["r", "r"]


@pytest.mark.parametrize("is_pushed_to", [False, True])
def test_a_fork_that_replaces_a_run_has_its_own_pull_request(site, is_pushed_to):
    run = propose(site)
    theirs = site.push("foundry/r", {"theirs": ""}) if is_pushed_to else ""
    run.resume()
    forked = site.project.json("fork", "r", "--id", "f", "--replace", status=3)
    assert (forked["pullRequest"]["number"], site.tip("foundry/r")) == (2, theirs)
    assert ("theirs" in Driver(site.project, "f").changes()) == is_pushed_to


@pytest.mark.parametrize("forge", [True, False], ids=["forge", "Git alone"])
def test_looking_at_unchanged_pull_requests_takes_few_connections_and_no_push(site, forge):
    land = {key: value for key, value in PROPOSE.items() if forge or key != "forge"}
    for name in "abcd":
        propose(site, AGENT, land | {"rebase": True}, story=f"touch {name}", name=name)
    site.push("main", *({"moved": str(number)} for number in range(3)))
    listing = {"GIT_FOUNDRY_FAILPOINT": "*.before:0:list"}
    counts = []
    for clone in (site.project, site.clone("ci", "--depth=1")):
        said = clone.foundry("resume", "--all", "--remote", "origin", env=listing).stderr
        counts += [(said.count("fetch.before"), said.count("push.before"))]
    assert counts == [(1, 0), (3, 0)]
