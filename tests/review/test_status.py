from msgspec.structs import replace

from foundry_git.git.repo import Repo
from foundry_git.plan.fold import FOLD
from foundry_git.review import status
from foundry_git.runs.runs import Runs
from tests.plan.test_any_history import PLANS, walk


def test_wherever_a_run_is_left_it_names_a_next_command(project):
    repo, statuses = Repo(project.path), set()
    for steps in PLANS.values():
        for seed in range(20):
            for _, state in FOLD.history("run", walk(steps, seed).lines):
                left = replace(state, head=replace(state.head, lease=None))
                run = status.summarise(Runs(repo), left)
                statuses.add(run.status)
                if run.status not in ("succeeded", "rejected"):
                    assert run.next.startswith("git foundry "), seed
    assert {"sealed", "waiting", "interrupted", "blocked", "failed", "succeeded"} <= statuses
