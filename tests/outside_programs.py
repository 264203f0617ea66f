"""Outside programs: skipping a test without them, standing in for them, and SSH keys."""

import shutil
import subprocess

import pytest


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)} on the PATH")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def ssh_key(path, passphrase=""):
    """Make a key at `path`, and return its public half."""
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", passphrase, "-f", path], check=True)
    return path.with_name(f"{path.name}.pub").read_text()
