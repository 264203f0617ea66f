from foundry_git.api import summaries
from foundry_git.git.repo import Repo
from foundry_git.model import events as ev
from tests.model.test_any_history import PLANS, walk


def test_every_run_that_has_stopped_short_names_a_next_command(project):
    repo, statuses = Repo(project.path), set()
    for steps in PLANS.values():
        for seed in range(50):
            script = walk(steps, seed)
            if script.head.lease:
                script.add(ev.LeaseReleased())
            run = summaries.summarise(repo, script.state)
            statuses.add(run.status)
            if run.status not in ("succeeded", "rejected"):
                assert run.next.startswith("git foundry "), seed
    assert {"waiting", "blocked", "failed", "succeeded"} <= statuses
