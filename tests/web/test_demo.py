import json
import signal
from urllib.parse import urlsplit

import pytest

from tests.helpers import TIMEOUT_S, Project
from tests.web.support import Served


@pytest.mark.slow
def test_the_demo_has_runs_in_several_states_and_leaves_nothing_running(project, tmp_path):
    made = Project(tmp_path / "demo")
    with project.start("demo", "--web", "--no-open", "--json", "--dir", made.path) as demo:
        try:
            url = urlsplit(json.loads(demo.stdout.readline())["url"])
            served = Served(None, url.port)
            words = " ".join(served.send("GET", f"/?{url.query}").words.split())
            review = served.send("GET", f"/runs/last-page?{url.query}").words
        finally:
            demo.send_signal(signal.SIGTERM)
        assert "Traceback" not in demo.communicate(timeout=TIMEOUT_S)[1] and demo.returncode == 0
    for section in ("Needs you 3", "Running 1", "Queue 2", "Just ended 1"):
        assert section in words
    assert "Since you last reviewed" in review and "runs backwards" in review
    assert made.json("status", "fuzz")["status"] == "cancelled"
    assert project.json("list") == []
