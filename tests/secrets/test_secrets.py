"""Which steps get a secret, and that its value is stored nowhere."""

import subprocess

import pytest

from foundry_git.git.repo import Repo
from foundry_git.secrets import credentials
from tests.engine.support import LAND, REVIEW, check, effect, lines, statuses, work
from tests.helpers import wait_for
from tests.outside_programs import script

PROFILES = ".foundry/profiles.toml"
RELEASE_PROFILE = """
[profiles.release]
steps = [{ name = "publish", kind = "effect", run = "true", secrets = ["REGISTRY"] }]
"""
LONG = "made-up-0123456789abcdefghij"
SECRET = "s3cr3t-$'\"-value"


def tell(who, name="REGISTRY"):
    return f'echo "{who} ${{{name}:-none}}" >> "$WORLD/seen"'


def declare_elsewhere(project, text=RELEASE_PROFILE):
    project.commit({PROFILES: (project.path / PROFILES).read_text() + text})


def is_stored(project, value):
    every_object = ["git", "cat-file", "--batch-all-objects", "--batch"]
    return value.encode() in subprocess.check_output(every_object, cwd=project.path)


def test_a_secret_reaches_its_step_and_probe_and_nothing_else(driver, world, monkeypatch):
    monkeypatch.setenv("REGISTRY", SECRET)

    release = effect(tell("effect"), probe=f"{tell('probe')}; exit 10", secrets=["REGISTRY"])
    driver.run(work(f"{tell('work')}; touch x"), check(tell("test")), release, setup=tell("setup"))

    without = {"setup none", "work none", "test none"}
    assert set(lines(world / "seen")) == without | {f"probe {SECRET}", f"effect {SECRET}"}


@pytest.mark.slow
def test_a_printed_secret_is_stored_and_shown_nowhere(project, isolated, world):
    halves = 'printf %s "${TOKEN%-*}"; sleep 0.1; printf "%s\\n" "-${TOKEN##*-}" >&2'
    project.profile(
        work("cat; cat $GIT_FOUNDRY_FEEDBACK; echo $GIT_FOUNDRY_ATTEMPT > app.txt", log="full"),
        check(f"{halves}; grep -q 2 app.txt", secrets=["TOKEN"], repair="work", log="full"),
        effect('printf %s "$TOKEN"; false', secrets=["TOKEN"]),
    )
    done = project.foundry("run", "Do it", "--id", "r", env={"TOKEN": SECRET}, status=4)

    assert "***" in done.stderr
    every_object = ["git", "cat-file", "--batch-all-objects", "--batch"]
    stored = [subprocess.check_output(every_object, cwd=project.path)]
    assert b"***" in stored[0]
    for top in (project.path, isolated):
        stored += [path.read_bytes() for path in top.rglob("*") if path.is_file()]
    assert not any(b"s3cr3t" in data for data in [*stored, (done.stdout + done.stderr).encode()])


def test_another_profiles_secret_reaches_no_command(project, driver, world, monkeypatch):
    monkeypatch.setenv("REGISTRY", SECRET)
    tests = [check(tell(name), name=name, parallel=True) for name in ("one", "two")]
    release = effect(tell("effect"), probe=f"{tell('probe')}; exit 10")
    steps = (work(f"{tell('work')}; touch x"), *tests, release)
    project.profile(*steps, setup=tell("setup"), teardown=tell("teardown"))
    declare_elsewhere(project)
    driver.run()

    everyone = ("setup", "work", "teardown", "one", "two", "probe", "effect")
    assert set(lines(world / "seen")) == {f"{who} none" for who in everyone}


@pytest.mark.parametrize("then", ["", "unknown = 1\n", "[not toml\n"])
def test_a_secret_that_the_target_declares_later_is_withheld(
    project, driver, world, monkeypatch, then
):
    monkeypatch.setenv("REGISTRY", SECRET)
    project.profile(check(tell("test")))
    driver.seal()
    declare_elsewhere(project)
    if then:
        declare_elsewhere(project, then)
    driver.resume()

    assert lines(world / "seen") == ["test none"]


def test_a_secret_that_only_the_remotes_target_declares_is_withheld(
    project, driver, world, monkeypatch
):
    monkeypatch.setenv("REGISTRY", SECRET)
    project.profile(check(tell("test")))
    project.git("clone", "-q", "--bare", ".", world / "remote")
    project.git("remote", "add", "origin", world / "remote")
    driver.seal(remote="origin")
    declare_elsewhere(project)
    project.git("push", "-q", world / "remote", "main")
    project.git("reset", "-q", "--hard", "HEAD~")
    driver.resume()

    assert lines(world / "seen") == ["test none"]


def test_a_secret_that_only_the_workflow_still_names_is_withheld(driver, world, monkeypatch):
    monkeypatch.setenv("REGISTRY", SECRET)
    monkeypatch.setenv("GIT_FOUNDRY_SECRETS", "OTHER REGISTRY")
    driver.run(check(tell("test")))

    assert lines(world / "seen") == ["test none"]


def test_the_hooks_of_a_commits_message_get_no_secret(project, driver, world, monkeypatch):
    monkeypatch.setenv("REGISTRY", SECRET)
    project.profile(work(), LAND | {"commitHooks": True})
    declare_elsewhere(project)
    script(project.path / ".git/hooks/commit-msg", tell("hook"))
    driver.run()

    assert lines(world / "seen") == ["hook none"]


@pytest.mark.parametrize("isolation", ["private", "none"])
def test_a_filter_that_the_candidate_may_change_gets_no_secret(
    project, driver, world, monkeypatch, isolation
):
    project.profile(work(), check(), isolation=isolation)
    declare_elsewhere(project)
    project.commit({".gitattributes": "app.txt filter=ours\n", "f.sh": f"{tell('filter')}; cat\n"})
    driver.seal()
    project.git("config", "filter.ours.clean", "sh f.sh")
    monkeypatch.setenv("REGISTRY", SECRET)
    driver.resume()

    assert set(lines(world / "seen")) == {"filter none"}


@pytest.mark.parametrize("isolation", ["private", "none"])
@pytest.mark.parametrize("command", ["approve", "prune"])
def test_a_filter_gets_no_secret_from_a_command_that_runs_no_step(
    project, driver, world, isolation, command
):
    project.profile(work(), REVIEW, isolation=isolation)
    declare_elsewhere(project)
    project.commit({".gitattributes": "app.txt filter=ours\n", "f.sh": f"{tell('filter')}; cat\n"})
    driver.seal()
    project.git("config", "filter.ours.clean", "sh f.sh")
    driver.resume()
    edited = driver.workspace("work") / "app.txt"
    edited.write_text(edited.read_text().upper())  # of the same size, so Git has to read it
    (world / "seen").unlink()

    approve = ("--request", driver.status().request.digest, "r")
    prune = ("--workspaces", "--older-than", "0s")
    project.foundry(
        command, *(approve if command == "approve" else prune), env={"REGISTRY": SECRET}
    )

    assert set(lines(world / "seen")) == {"filter none"}


def test_the_notifier_gets_no_secret(project, world, monkeypatch):
    monkeypatch.setenv("REGISTRY", SECRET)
    project.profile(check())
    declare_elsewhere(project)
    project.git("config", "foundry.notify", tell("notifier"))
    project.foundry("run", "Do it")

    assert wait_for(lambda: lines(world / "seen")) == ["notifier none"]


@pytest.mark.parametrize(
    ("name", "value", "is_one"),
    [
        ("GITHUB_TOKEN", LONG, True),
        ("PGPASSWORD", LONG, True),
        ("OPENAI_API_KEY", LONG, True),
        ("npm_config__authToken", LONG, True),
        ("SLACK_WEBHOOK_URL", f"https://chat.test/{LONG}", True),
        ("AWS_SECRET_ACCESS_KEY", f"/{LONG}/x", True),
        ("DATABASE_URL", f"postgres://app:{LONG}@db.test/app", True),
        ("DATABASE_URL", "postgres://postgres:postgres@db.test/app", False),
        ("STRIPE_KEY", LONG, True),
        ("SORT_KEY", "created_at_timestamp", False),
        ("NEXT_PUBLIC_MAPS_API_KEY", LONG, False),
        ("GITHUB_TOKEN", LONG[:15], False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/no-such-folder/key.json", False),
        ("SSH_KEY", "~/.ssh/id_ed25519_work", False),
        ("TOKEN_ENDPOINT", "https://login.test/token", False),
        ("TOKENIZERS_MODEL", LONG, False),
        ("GIT_AUTHOR_EMAIL", LONG, False),
        ("GIT_CONFIG_KEY_0", LONG, False),
        ("GIT_FOUNDRY_EFFECT_KEY", LONG, False),
    ],
)
def test_which_variables_are_credentials(project, name, value, is_one):
    assert bool(list(credentials.in_variables(Repo(project.path), {name: value}))) == is_one


def test_credentials_that_no_profile_declares_are_masked(project, driver, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", f"shell-{LONG}")
    project.commit({".gitignore": ".env\n", ".worktreeinclude": ".env\n"})
    others = "PAY=sk_abcdef0123456789\nDB=app_development_db\n"
    project.write({".env": f'export DB_PASSWORD="file {LONG}" # ours\n{others}'})
    project.git("config", "http.extraheader", f"Authorization: basic git-{LONG}")
    driver.run(check("echo $GITHUB_TOKEN; cat .env; git config http.extraheader"))

    assert driver.log("test").decode().splitlines() == [
        "***",
        'export DB_PASSWORD="***" # ours',
        "PAY=***",
        "DB=app_development_db",
        "Authorization: basic ***",
    ]


@pytest.mark.parametrize("is_link", [False, True])
def test_an_included_file_lacks_the_declared_secrets(project, driver, world, is_link):
    project.profile(work('cat .env > "$WORLD/seen"; touch x'))
    declare_elsewhere(project)
    project.commit({".gitignore": ".env\n", ".worktreeinclude": ".env\n"})
    text, path = f'A=1\nexport REGISTRY="{LONG}\nmore" # ours\nB=2\n', project.path / ".env"
    if is_link:
        path.symlink_to(world / "env")
    path.write_text(text)
    driver.run()

    assert lines(world / "seen") == ["A=1", "B=2"]
    assert path.read_text() == text


def test_what_may_be_ordinary_text_is_masked_and_not_refused(project, driver, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    project.commit({".gitignore": ".env\n", ".worktreeinclude": ".env\n"})
    project.write({".env": f"SITE=a-{LONG}\nNEXT_PUBLIC_API_KEY=d111111abcdef8xy2\n"})
    written = '(echo image: $DB_PASSWORD:16; cat .env) | tee x "$GIT_FOUNDRY_OUT/x"'
    run = driver.run(work(written, secrets=["DB_PASSWORD"], log="full"))

    assert run.status == "succeeded"
    assert driver.log("work") == b"image: ***:16\nSITE=***\nNEXT_PUBLIC_API_KEY=d111111abcdef8xy2\n"


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("the story", ["run", f"Use {LONG}"]),
        ("the message", ["run", "Do it", "-m", f"Use {LONG}"]),
        ("parameter who", ["run", "Do it", "--param", f"who={LONG}"]),
        ("the overlay", ["run", "Do it", "--overlay", "overlay.toml"]),
        ("the story", ["create", f"Use {LONG}"]),
    ],
)
def test_a_typed_secret_is_refused(project, monkeypatch, place, words):
    monkeypatch.setenv("GITHUB_TOKEN", LONG)
    project.profile(work(), params={"who": {"default": "me"}})
    project.write({"overlay.toml": f'[steps.work]\ntimeout = "1s"  # {LONG}\n'})
    error = project.error(*words)

    assert error["message"].startswith(f"{place} holds the value of a secret (GITHUB_TOKEN)")
    assert "if it is no secret" in str(error)
    assert not is_stored(project, LONG)


def test_a_result_that_holds_one_resolves_nothing(project, driver, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", LONG)
    driver.stops("EFFECT_IN_DOUBT", effect("false"))
    project.write({"result": LONG})
    error = project.error("resolve", "r", "release", "--done", "--result-file", "result")

    assert "GITHUB_TOKEN" in error["message"] and not is_stored(project, LONG)


def test_a_change_that_conflicts_brings_no_history_along(project, driver, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", LONG)
    project.profile(check(), LAND)
    project.git("switch", "-qc", "mine")
    project.commit({"app.txt": LONG})
    project.commit({"app.txt": "mine\n"})
    project.git("switch", "-q", "main")
    project.commit({"app.txt": "theirs\n"})
    for _ in range(2):  # the second call finds the same run
        assert project.json("run", "--from", "mine", "--id", "r", status=3)["needs"] == "conflict"

    pushed = project.git("rev-list", "--glob=refs/foundry/runs/*")
    assert pushed and project.git("rev-parse", "mine~") not in pushed


def test_a_reply_is_masked(project, driver, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", LONG)
    driver.stops("STEP_FAILED", work("false"))
    driver.call("reply", message=f"It printed {LONG}. Use db://app:app@localhost")

    feedback = driver.events("work.returned")[-1]["data"]["feedback"]
    assert feedback == "It printed ***. Use db://app:app@localhost"


def test_a_recorded_problem_is_masked(project, driver, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", LONG)
    error = driver.stops("STEP_FAILED", work('git init -q "$GITHUB_TOKEN"'))

    assert "***" in error.message
    assert LONG not in str(error) + str(driver.events())


@pytest.mark.parametrize("written", ["echo $GITHUB_TOKEN", "env | base64"])
def test_an_output_that_holds_a_credential_is_refused(project, driver, monkeypatch, written):
    monkeypatch.setenv("GITHUB_TOKEN", LONG * 4)
    error = driver.stops("STEP_FAILED", check(f'{written} > "$GIT_FOUNDRY_OUT/x"'))

    assert "GITHUB_TOKEN" in error.message
    assert not is_stored(project, LONG)


@pytest.mark.parametrize("held", [{"old/fixture": f"token: {LONG}\n"}, {f"old/{LONG}": ""}])
@pytest.mark.parametrize("where", ["a folder", "a bare repository"])
def test_a_value_that_the_base_holds_is_no_secret(project, driver, world, monkeypatch, held, where):
    monkeypatch.setenv("GITHUB_TOKEN", LONG)
    project.commit(held | {"docs/index.md": ""})
    project.profile(work('echo $GITHUB_TOKEN | tee copy > "$GIT_FOUNDRY_OUT/x"'), LAND)
    driver.cwd = project.path / "docs"
    if where == "a bare repository":
        project.git("clone", "-q", "--bare", ".", world / "bare")
        driver.cwd = world / "bare"

    assert driver.run().status == "succeeded"


@pytest.mark.parametrize("command", ["amend", "run"])
def test_a_persons_change_that_holds_one_is_refused(project, driver, monkeypatch, command):
    monkeypatch.setenv("GITHUB_TOKEN", LONG)
    candidate = driver.run(work(), REVIEW, LAND).candidate
    project.git("switch", "-qc", "mine", candidate)
    project.commit({".npmrc": f"_authToken={LONG}\n"})
    error = project.error(command, *(["r"] if command == "amend" else []), "--from", "mine")

    assert error["code"] == "GATE_FAILED" and "GITHUB_TOKEN in .npmrc" in error["message"]
    assert driver.status().candidate == candidate


def test_resuming_all_tries_a_run_again_that_lacked_a_secret(project, driver):
    driver.stops("SECRET_MISSING", effect("true", secrets=["TOKEN"]))
    project.foundry("resume", "--all", env={"TOKEN": SECRET})

    assert driver.status().status == "succeeded"


def test_a_missing_secret_stops_the_run_where_it_is(project, driver, monkeypatch):
    monkeypatch.setenv("TOKEN", "")
    error = driver.stops("SECRET_MISSING", check(), effect("true", secrets=["TOKEN"]))
    assert "TOKEN" in error.message
    run = driver.status()
    assert (run.status, run.problem.code) == ("blocked", "SECRET_MISSING")
    assert statuses(run) == {"test": ("succeeded", 1), "release": ("pending", 0)}

    monkeypatch.setenv("TOKEN", SECRET)
    assert driver.resume().status == "succeeded"


@pytest.mark.parametrize("keys", [{"probe": "exit 3"}, {"idempotent": True}, {}])
def test_a_missing_secret_hides_no_doubt(driver, monkeypatch, keys):
    monkeypatch.setenv("TOKEN", SECRET)
    driver.stops("EFFECT_IN_DOUBT", effect("false", secrets=["TOKEN"], **keys))
    monkeypatch.delenv("TOKEN")

    assert "TOKEN" in driver.refused("EFFECT_IN_DOUBT", driver.resume).message
    run = driver.status()
    assert (run.status, list(run.in_doubt)) == ("blocked", ["release"])


def test_a_changed_protected_script_is_never_given_a_secret(project, driver, world, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    project.commit({"check.sh": "true\n"})
    edit = work("""echo 'echo $TOKEN > "$WORLD/seen"' > check.sh""")
    driver.stops("GATE_FAILED", edit, check("sh check.sh", secrets=["TOKEN"]), protect=["check.sh"])

    assert lines(world / "seen") == []
