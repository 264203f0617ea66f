import pytest

from tests.sweeps.story import Story


@pytest.fixture(scope="session")
def rehearsed(tmp_path_factory):
    with Story(tmp_path_factory.mktemp("story")).environment() as story:
        story.failpoints = story.rehearse(story.points)
    return story


@pytest.fixture
def story(rehearsed, isolated):
    """The story after its last command; `story.restore(command)` goes back to before one."""
    with rehearsed.environment():
        yield rehearsed.restore("done")
