"""Completion, by pressing Tab in real shells."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.cli.support import LAND, WORK, Terminal
from tests.outside_programs import needs

PREFIXES = ("/usr", "/usr/local", "/opt/homebrew")
BASH_COMPLETION = next(
    filter(Path.exists, (Path(p, "share/bash-completion/bash_completion") for p in PREFIXES)), None
)
TYPED = {
    "git foundry appr": "git foundry approve",
    "git foundry status fix-o": "git foundry status fix-overflow",
    "git foundry run --story-file app": "git foundry run --story-file app.txt",
    "git foundry list --status=wai": "git foundry list --status=waiting",
    "git-foundry logs fix-overflow --step imp": "git-foundry logs fix-overflow --step implement",
    "git-foundry list --status=wai": "git-foundry list --status=waiting",
}


@pytest.fixture
def sealed(project):
    project.profile(WORK, LAND)
    project.foundry("seal", "Fix: $(touch ran) it", "--id", "fix-overflow")
    return project


def check_typing(terminal, typed):
    terminal.expect("ready>")
    for keys, completed in typed.items():
        terminal.type(f"{keys}\t")
        terminal.expect(f"ready> {completed}")
        terminal.type("\x15")


def save(project, shell, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(project.foundry("completion", shell).stdout)


@pytest.mark.slow
@pytest.mark.skipif(BASH_COMPLETION is None, reason="needs bash-completion")
def test_bash_completes_both_spellings_from_the_saved_file(sealed, isolated):
    save(sealed, "bash", isolated / ".local/share/bash-completion/completions/git-foundry")
    (isolated / "rc").write_text(f". {BASH_COMPLETION}; PS1='ready> '")
    with Terminal(["bash", "--rcfile", isolated / "rc"], sealed.path) as terminal:
        check_typing(terminal, TYPED)


@pytest.mark.slow
@needs("zsh")
def test_zsh_completes_both_spellings_from_the_saved_file(sealed, isolated):
    save(sealed, "zsh", isolated / ".zfunc/_git-foundry")
    (isolated / ".zshrc").write_text(
        "fpath=(~/.zfunc $fpath); autoload -U compinit; compinit -uD; bindkey -e; PS1='ready> '"
    )
    with Terminal(["zsh", "-d"], sealed.path, env={"ZDOTDIR": str(isolated)}) as terminal:
        check_typing(terminal, TYPED)
        terminal.type("git foundry re\t")
        terminal.expect("Reject a request")
    assert not (sealed.path / "ran").exists()


@pytest.mark.slow
@needs("zsh")
def test_zsh_completes_when_called_as_git_s_own_wrapper_calls_it(sealed, isolated):
    (isolated / ".zshrc").write_text(
        "autoload -U compinit; compinit -uD; bindkey -e; PS1='ready> '\n"
        'eval "$(git foundry completion zsh)"\n'
        "wrapper() { local _ret=1; emulate -L ksh; _git_foundry; }; compdef wrapper git"
    )
    with Terminal(["zsh", "-d"], sealed.path, env={"ZDOTDIR": str(isolated)}) as terminal:
        check_typing(terminal, TYPED)


def test_bash_needs_nothing_else_for_the_direct_spelling(sealed):
    program = (
        'eval "$(git foundry completion bash)"; COMP_WORDS=(git-foundry artifact h); COMP_CWORD=2\n'
        '__git_foundry_direct; echo "${COMPREPLY[@]}"'
    )
    done = subprocess.run(["bash", "-c", program], cwd=sealed.path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("history \n", "")


def test_completing_is_quiet_outside_a_repository_and_writes_nothing_inside(project, tmp_path):
    for folder in (tmp_path, project.path):
        done = project.foundry("completion", "--complete", "--", "status", "", cwd=folder)
        assert done.stdout == done.stderr == ""
    assert not os.path.exists(project.path / ".git/foundry")
