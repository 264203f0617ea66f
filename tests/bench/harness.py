"""Environments, scratch repositories and interleaved timing."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
MIB = 1024 * 1024
NO_TELEMETRY = {"DVC_NO_ANALYTICS": "1", "LANGSMITH_TRACING": "false", "DO_NOT_TRACK": "1"}


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int  # of the largest process
    stdout: str


class Bench:
    def __init__(self, root, rounds, *, with_peers):
        self.root, self.rounds, self._numbers = root, rounds, itertools.count()
        self.ours = self._environment("ours", str(HERE.parents[1]))
        self.peers = root / "peers/bin"
        if with_peers:
            self._environment("peers", "-r", str(HERE / "peers.txt"))
        shutil.rmtree(root / "scratch", ignore_errors=True)
        home = root / "home"
        home.mkdir(exist_ok=True)
        (home / ".gitconfig").write_text(
            "[user]\nname = Bench\nemail = bench@example.com\n[init]\ndefaultBranch = main\n"
            "[gc]\nauto = 0\n[maintenance]\nauto = false\n"
        )
        path = os.pathsep.join([str(self.ours), str(self.peers), os.environ["PATH"]])
        self.env = {"HOME": str(home), "PATH": path, "GIT_CONFIG_NOSYSTEM": "1", **NO_TELEMETRY}
        self.env["XDG_CACHE_HOME"] = str(home / ".cache")

    def _environment(self, name, *requirements):
        folder = self.root / name
        if not folder.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [folder / "bin/pip", "install", "-q", *requirements]
        done = subprocess.run(install, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return folder / "bin"

    def folder(self):
        path = self.root / "scratch" / str(next(self._numbers))
        path.mkdir(parents=True)
        return path

    def repository(self, steps=(), path=None, **keys):
        path = path or self.folder()
        (path / ".foundry").mkdir(parents=True)
        header = "".join(f"profiles.default.{k} = {json.dumps(v)}\n" for k, v in keys.items())
        tables = (
            "[[profiles.default.steps]]\n"
            + "".join(f"{k} = {json.dumps(v)}\n" for k, v in s.items())
            for s in steps
        )
        (path / ".foundry/profiles.toml").write_text(header + "".join(tables))
        self.run(path, "sh", "-c", "git init -q && git add -A && git commit -qm Start")
        return path

    def run(self, cwd, *argv, stdin="", status=0):
        """Run a command to its end; it must exit with `status`."""
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            os.sync()  # or this command's syncs would pay for what the last one left unwritten
            start = time.perf_counter()
            process = subprocess.Popen(
                argv, cwd=cwd, env=self.env, stdin=subprocess.PIPE, stdout=out, stderr=err
            )
            process.stdin.write(stdin.encode())
            process.stdin.close()
            _, raw, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            process.returncode = os.waitstatus_to_exitcode(raw)
            out.seek(0)
            err.seek(0)
            assert process.returncode == status, (argv, process.returncode, err.read()[-2000:])
            unit = 1 if sys.platform == "darwin" else 1024
            return Measured(seconds, usage.ru_maxrss * unit, out.read().decode(errors="replace"))

    def program(self, name, *args):
        """The command for one of `programs/`, in the environment that it needs."""
        python = (self.ours if name.endswith(("foundry", "sqlite")) else self.peers) / "python"
        return (python, HERE / "programs" / f"{name}.py", *map(str, args))

    def medians(self, contenders, rounds=None):
        """Each contender's median. They take turns, so that drift in the machine hits all alike."""
        samples = {name: [] for name in contenders}
        for _ in range(rounds or self.rounds):
            for name, measure in contenders.items():
                samples[name].append(measure())
        return {name: statistics.median(values) for name, values in samples.items()}


def row(work, ours, beside="", ratio="", target="", met=None):
    verdict = "" if met is None else ": met" if met else ": **missed**"
    print(f"| {work} | {ours} | {beside} | {ratio} | {target}{verdict} |", flush=True)


def faster(work, ours_s, peer, peer_s, times=None):
    ratio = peer_s / ours_s
    words = f"{ratio:.1f}x faster" if ratio >= 1 else f"{1 / ratio:.1f}x slower"
    target = (f"{times}x faster", ratio >= times) if times else ()
    row(work, duration(ours_s), f"{peer}: {duration(peer_s)}", words, *target)


def at_most(work, ours_s, floor, floor_s, times):
    ratio = ours_s / floor_s
    beside = f"{floor}: {duration(floor_s)}"
    row(
        work,
        duration(ours_s),
        beside,
        f"{ratio:.{2 if times < 1.5 else 1}f}x",
        f"at most {times}x",
        ratio <= times,
    )


def duration(seconds):
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def size(size_bytes):
    return f"{size_bytes / MIB:.0f} MiB"
