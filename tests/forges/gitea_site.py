"""A repository of an organisation on a real Gitea, with `tea` signed in as a plain writer."""

import itertools
import re
import subprocess
from http.cookiejar import CookieJar
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from tests.forges.site import STRANGER, WRITERS, Site
from tests.helpers import TIMEOUT_S, wait_for

_EVENTS = {"request": "REQUEST_CHANGES", "approve": "APPROVED", "comment": "COMMENT"}
_numbers = itertools.count(1)


class GiteaSite(Site):
    name = "gitea"
    styles = ("merge", "squash", "rebase", "rebase-merge", "fast-forward-only")

    def __init__(self, server, project):
        self.server, self.project = server, project
        self.owner = f"team{next(_numbers)}"
        self.path = f"/repos/{self.owner}/app"
        server.post("/orgs", username=self.owner)
        server.post(f"/orgs/{self.owner}/repos", name="app", default_branch="main")
        self.add_team("writers", "write", *WRITERS)
        self.add_team("readers", "read", STRANGER)
        token = server.account("author").token
        self.url = f"http://author:{token}@127.0.0.1:{server.port}/{self.owner}/app.git"
        project.git("remote", "add", "origin", self.url)
        project.git("push", "-q", "-u", "origin", "main")
        server.wait_for_first_push(self.path)
        self.sign_in("author")

    def add_team(self, name, access, *members, **units):
        units = {f"repo.{unit}": units.get(unit, access) for unit in ("code", "issues", "pulls")}
        team = self.server.post(
            f"/orgs/{self.owner}/teams", name=name, units_map=units, includes_all_repositories=True
        )
        for member in members:
            self.server.account(member)
            self.server.send("PUT", f"/teams/{team['id']}/members/{member}")

    def sign_in(self, who):
        """Make this account tea's default. `dev` owns the repository."""
        url, token = f"http://127.0.0.1:{self.server.port}", self.server.account(who).token
        for words in (["add", "--name", who, "--url", url, "--token", token], ["default", who]):
            subprocess.run(["tea", "login", *words], check=True, capture_output=True)

    def requests(self):
        return self.server.requests_of_tea()

    def let_time_pass(self):
        wait_for(lambda: all(pull.stamp for pull in self.forge().open_pulls()), "Gitea's clock")

    def protect(self, up_to_date=False):
        rule = {"rule_name": "main", "enable_push": False, "block_on_outdated_branch": up_to_date}
        self.server.post(f"{self.path}/branch_protections", **rule)

    def review(self, number, who, verdict, text="", lines=()):
        return self.server.account(who).post(
            f"{self.path}/pulls/{number}/reviews",
            event=_EVENTS.get(verdict, "PENDING"),
            body=text,
            comments=[{"path": path, "new_position": n, "body": said} for path, n, said in lines],
        )["id"]

    def reply(self, number, review, who, text):
        """Answer the review's first comment on a line. Only Gitea's pages can."""
        first = self.server.get(f"{self.path}/pulls/{number}/reviews/{review}/comments")[0]
        jar, home = CookieJar(), f"http://127.0.0.1:{self.server.port}"
        browser = build_opener(ProxyHandler({}), HTTPCookieProcessor(jar))

        def submit(page, action, **form):
            with browser.open(home + page, timeout=TIMEOUT_S) as shown:
                form["_csrf"] = re.search(r"csrfToken: '(.*?)'", shown.read().decode())[1]
            browser.open(home + action, urlencode(form).encode(), TIMEOUT_S).close()

        password = self.server.account(who).password
        submit("/user/login", "/user/login", user_name=who, password=password)
        submit(
            "/user/settings",
            f"/{self.owner}/app/pulls/{number}/files/reviews/comments",
            origin="timeline",
            side="proposed",
            single_review="true",
            reply=review,
            path=first["path"],
            line=first["position"],
            content=text,
        )

    def dismiss(self, number, review):
        self.server.post(f"{self.path}/pulls/{number}/reviews/{review}/dismissals", message="No")

    def comment(self, number, who, text):
        path = f"{self.path}/issues/{number}/comments"
        return self.server.account(who).post(path, body=text)["id"]

    def edit(self, number, comment, text):
        self.server.send("PATCH", f"{self.path}/issues/comments/{comment}", body=text)

    def close(self, number):
        self.server.send("PATCH", f"{self.path}/pulls/{number}", state="closed")

    def merge(self, number, style, delete_branch=False):
        path, reviewer = f"{self.path}/pulls/{number}", self.server.account("reviewer")
        tip = self.tip(self.server.get(path)["head"]["label"])
        how = {"Do": style, "head_commit_id": tip, "delete_branch_after_merge": delete_branch}
        # It refuses until it has checked the last push for conflicts.
        wait_for(lambda: reviewer.request("POST", f"{path}/merge", **how)[0] == 200, "the merge")

    def check(self, number, name, passes):
        head = self.server.get(f"{self.path}/pulls/{number}")["head"]["sha"]
        result = {"state": "success" if passes else "failure", "context": name}
        url = f"https://ci.example/{name}"
        self.server.post(f"{self.path}/statuses/{head}", **result, target_url=url)

    def open(self, branch):
        self.server.account("author").post(
            f"{self.path}/pulls", title="A", head=branch, base="main"
        )

    def open_from_fork(self, branch):
        stranger = self.server.account(STRANGER)
        stranger.post(f"{self.path}/forks", name=self.owner)
        file = {"content": "eA==", "branch": "main", "new_branch": branch}
        stranger.post(f"/repos/{STRANGER}/{self.owner}/contents/theirs", **file)
        stranger.post(f"{self.path}/pulls", title="Mine", head=f"{STRANGER}:{branch}", base="main")
