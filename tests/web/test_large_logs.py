"""A large log is never unpacked for a run's page, and at most once for its parts."""

import pytest

from foundry_git import Store
from foundry_git.git.objects import Objects
from tests.engine.support import check


def test_a_log_is_read_in_parts_from_its_file_and_then_from_git(project, driver, served):
    driver.run(check("printf 0123456789"))
    for _ in ("from its file", "from Git"):
        places = ({}, {"after": 8}, {"after": 99}, {"before": 4})
        parts = [served.get("runs", "r", "logs", "test", 1, **place) for place in places]
        assert [part.words for part in parts] == ["0123456789", "89", "", "0123"]
        assert {size for part in parts for size in part.attributes("data-size")} == {"10"}
        assert served.get("runs", "r", "logs", "test", 2).status == 404
        with Store.open(project.path) as store:
            store.prune()


@pytest.mark.slow
def test_a_large_log_is_unpacked_only_when_it_is_opened_and_git_alone_has_it(
    project, driver, served, monkeypatch
):
    driver.run(check("seq 300000", log="full"))
    streamed, stream = [], Objects.stream
    monkeypatch.setattr(Objects, "stream", lambda *args: streamed.append(args) or stream(*args))

    def parts():
        places = ({}, {"after": 0}, {"near": 1_000_000}, {"before": 70_000})
        return [served.get("runs", "r", "logs", "test", 1, **place).words for place in places]

    assert "300000" in served.get("runs", "r").words
    from_the_file = parts()
    with Store.open(project.path) as store:
        store.prune()
    assert "open its log" in served.get("runs", "r").words and streamed == []
    assert parts() == from_the_file and len(streamed) == 1
    assert from_the_file[0].split()[-1] == "300000" and from_the_file[1].startswith("1\n2\n")
