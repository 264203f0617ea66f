"""The real aider, in a network with nothing but a scripted model on loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.outside_programs import needs

AIDER = os.environ.get("FOUNDRY_TEST_AIDER")
MODEL = "openai/scripted"


def whole_file(greeting):
    return f"Here it is.\n\ngreet.sh\n```\necho {greeting}\n```\n"


@pytest.mark.slow
@needs("unshare", "ip")
@pytest.mark.skipif(not AIDER, reason="set FOUNDRY_TEST_AIDER to the path of an installed aider")
def test_aider_takes_a_story_from_init_through_a_repair_to_a_landing(project, isolated, tmp_path):
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("this system allows no network namespace")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/aider").symlink_to(Path(AIDER).absolute())
    facts = {"max_input_tokens": 100000, "litellm_provider": "openai", "mode": "chat"}
    (isolated / ".aider.model.metadata.json").write_text(json.dumps({MODEL: facts}))
    answers = [["wanted hello, got helo", whole_file("hello")], ["Greet", whole_file("helo")]]
    (tmp_path / "answers.json").write_text(json.dumps(answers))
    check = 'got=$(sh greet.sh); test "$got" = hello || { echo "wanted hello, got $got"; exit 1; }'
    project.commit({"greet.sh": "echo bye\n", "check.sh": check})
    config = (project.path / ".git/config").read_text()
    # Built from nothing, so that no key or proxy of the user's is within its reach.
    env = {
        "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(isolated),
        "XDG_CACHE_HOME": str(isolated / ".cache"),
        "GIT_CONFIG_NOSYSTEM": "1",
        "AIDER_MODEL": MODEL,
        "OPENAI_API_KEY": "unused",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    story = (
        "git foundry init --agent aider --test 'sh check.sh' && git add .foundry && "
        "git commit -qm Profile && "
        "git foundry run '!touch ran; Greet people in greet.sh' --id r --waiting-ok"
    )
    model = [
        sys.executable,
        Path(__file__).with_name("scripted_model.py"),
        tmp_path / "answers.json",
    ]
    done = subprocess.run(
        ["unshare", "-rn", *model, story],
        cwd=project.path,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    run = project.approve("r", "--resume")
    assert (run["status"], run["steps"][0]["attempts"]) == ("succeeded", 2)
    assert (project.path / "greet.sh").read_text() == "echo hello\n"
    assert project.git("diff", "--name-only", "main~", "main") == "greet.sh"
    assert (project.path / ".git/config").read_text() == config
