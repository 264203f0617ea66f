"""What only one forge does."""

import pytest

from foundry_git.base.errors import RemoteDeclined, RemoteUnavailable
from tests.forges.test_contract import said

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["github", "gitlab"])
def test_bots_and_deleted_accounts_do_not_count_and_a_failed_question_is_no_answer(request, name):
    site = request.getfixturevalue(f"{name}_site")
    number = site.propose().number
    for who in ("helper[bot]", None, "reviewer"):
        site.comment(number, who, "/foundry Do it")
    site.requests()
    assert said(site, number) == [("reviewer", "Do it")]

    before_the_last = [None] * (len(site.requests()) - 1)
    for status, error in ((429, RemoteUnavailable), (403, RemoteDeclined)):
        site.faults = [*before_the_last, (status, {}, {})]
        with pytest.raises(error):
            said(site, number)


def test_github_s_classic_protection_shows_in_one_pull_request(github_site):
    site, pull = github_site, github_site.propose()
    site.is_classic, forge = True, site.forge()
    assert forge.needs_update(pull) is None
    assert forge.needs_update(pull._replace(number=99)) is None
    site.mergeable_state, forge = "behind", site.forge()
    assert forge.needs_update(pull) is True
    assert forge.needs_update(pull._replace(number=99)) is True
    site.mergeable_state = "blocked"
    assert site.forge().needs_update(pull) is False


def test_asking_github_again_for_the_same_checks_spends_none_of_its_rate(github_site):
    site, pull = github_site, github_site.propose()
    site.check(pull.number, "test", passes=False)
    first = site.forge().failed_checks(pull)
    assert (site.forge().failed_checks(pull), len(first), site.unmodified) == (first, 1, 2)

    site.check(pull.number, "test", passes=True)
    assert site.forge().failed_checks(pull) == []


def test_a_merge_queue_needs_no_update(github_site):
    github_site.needs_up_to_date = github_site.has_queue = True
    assert github_site.forge().needs_update(github_site.propose()) is False


def test_gitlab_s_trains_and_internal_notes(gitlab_site):
    site, pull = gitlab_site, gitlab_site.propose()
    site.needs_up_to_date = site.has_trains = True
    assert site.forge().needs_update(pull) is False
    site.has_trains, site.rebases_by_itself = False, True
    assert site.forge().needs_update(pull) is False

    site.add_remark(pull.number, "reviewer", "internal", "/foundry Not for outsiders")
    site.comment(pull.number, "author", "requested changes")  # typed, so no verdict
    site.review(pull.number, "reviewer", "request", "For all")
    assert said(site, pull.number) == [("reviewer", "For all")]


def test_gitea_s_writers_are_told_from_its_readers_with_or_without_an_admin(gitea_site):
    site, server = gitea_site, gitea_site.server
    number = site.propose().number
    site.add_team("triage", "write", "triager", code="read")
    site.add_team("support", "write", "supporter", code="none")
    site.add_team("others", "write", "colleague")
    for who, access in (("guest", "write"), ("visitor", "read"), ("leaver", "write")):
        server.account(who)
        server.send("PUT", f"{site.path}/collaborators/{who}", permission=access)
    for who in ("triager", "supporter", "colleague", "guest", "visitor", "leaver", "reviewer"):
        site.comment(number, who, "/foundry Do it")
    server.send("DELETE", "/admin/users/leaver?purge=true")
    server.send("PATCH", "/admin/users/triager", login_name="triager", visibility="private")

    forge, warnings = site.forge(), []
    forge.warn = warnings.append
    assert [one.author for one in forge.feedback(forge.get(number))] == ["guest", "reviewer"]
    assert any("colleague" in one for one in warnings)

    site.sign_in("dev")
    assert [who for who, _ in said(site, number)] == ["colleague", "guest", "reviewer"]


def test_a_reader_s_push_to_refs_for_on_gitea_is_not_the_run_s_pull_request(gitea_site):
    site = gitea_site
    site.project.commit({"theirs": ""})
    login = f"stranger:{site.server.account('stranger').token}"
    url = f"http://{login}@{site.url.partition('@')[2]}"
    site.project.git("push", "-q", url, "HEAD:refs/for/main/fix")
    assert len(site.server.get(f"{site.path}/pulls")) == 1

    assert site.forge().find("stranger/fix", "main") is None
    assert site.forge().open_pulls() == []


def test_a_person_s_repository_on_gitea_needs_only_the_documented_scopes(gitea_site, monkeypatch):
    site, server = gitea_site, gitea_site.server
    server.post("/user/repos", name=site.owner, private=True, default_branch="main")
    site.path = f"/repos/dev/{site.owner}"
    for who, access in (("author", "write"), ("reviewer", "write"), ("stranger", "read")):
        server.send("PUT", f"{site.path}/collaborators/{who}", permission=access)
    site.project.git("remote", "set-url", "origin", server.url(site.owner))
    site.project.git("push", "-q", "origin", "main")
    server.wait_for_first_push(site.path)
    scopes = ["write:repository", "read:issue", "read:organization", "read:user"]
    monkeypatch.setenv("GITEA_TOKEN", server.account("author").new_token(scopes))
    monkeypatch.setenv("GITEA_INSTANCE_URL", f"http://127.0.0.1:{server.port}")

    pull = site.propose()
    site.forge().update(pull.number, body="More")
    for who in ("stranger", "reviewer", "dev"):
        site.comment(pull.number, who, "/foundry Do it")

    assert [who for who, _ in said(site, pull.number)] == ["reviewer", "dev"]
    assert site.forge().needs_update(pull) is False
