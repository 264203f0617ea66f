"""The release guide, as it is written: a real build, two signers, and two real indexes."""

import hashlib
import io
import json
import os
import re
import signal
import subprocess
import threading
import zipfile
from contextlib import contextmanager
from wsgiref.simple_server import WSGIRequestHandler, make_server

import pytest

from tests.cli.manual import DOCS
from tests.cli.support import masked
from tests.helpers import TIMEOUT_S
from tests.outside_programs import needs, ssh_key

pytestmark = [pytest.mark.slow, needs("make", "ssh-keygen")]
NEEDS_EXTRA = "needs pip install -e '.[slow]'"
PAGE = (DOCS / "release-pipeline.md").read_text()
FILES = dict(re.findall(r"(?s)```(?:toml|python)\n# (\S+)\n(.*?)```", PAGE))
SESSIONS = re.findall(r"(?s)```console\n(.*?)```", PAGE)


class Quiet(WSGIRequestHandler):
    def log_message(self, *_):
        pass


class Index:
    """pypiserver, behind a front that counts uploads and can fail them."""

    def __init__(self, folder, token):
        pypiserver = pytest.importorskip("pypiserver", reason=NEEDS_EXTRA)
        folder.mkdir()
        self.folder, self.uploads, self.faults, self.on_request = folder, [], [], None
        self._app = pypiserver.app(
            roots=[folder],
            auther=lambda _, password: password == token,
            disable_fallback=True,  # or it would send the probe to a public index
            overwrite=True,  # so that only the release keeps a file from being sent twice
        )

    def __call__(self, request, respond):
        if self.on_request:
            self.on_request()
        if request["REQUEST_METHOD"] != "POST":
            return self._app(request, respond)
        body = request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
        request["wsgi.input"] = io.BytesIO(body)
        fault = self.faults.pop(0) if self.faults else None
        if fault != "refuse":
            self.uploads.append(re.search(rb'filename="(.*?)"', body)[1].decode())
            answer = self._app(request, respond if fault is None else lambda *_: None)
            if fault is None:
                return answer
        respond("429 Too Many Requests", [])  # twine would retry a 5xx by itself
        return []

    @contextmanager
    def serving(self):
        with make_server("127.0.0.1", 0, self, handler_class=Quiet) as server:
            thread = threading.Thread(target=server.serve_forever, args=(0.05,))
            thread.start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()
                thread.join()


class Reader:
    """Types the commands of a `console` block, which must print what it shows."""

    def __init__(self):
        self._requests, self._process = {}, None

    def type(self, session, clone, **env):
        for typed, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session):
            typed = re.sub(r"(?<=--request )\w+", lambda found: self._requests[found[0]], typed)
            with subprocess.Popen(
                typed,
                shell=True,
                cwd=clone.path,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            ) as self._process:
                said = self._process.communicate(timeout=TIMEOUT_S)[0]
            pattern = "".join(
                "(?:.*\n)*" if line == "..." else re.escape(line).replace(r"\.\.\.", ".*") + "\n"
                for line in masked(shown).splitlines()
            )
            assert re.fullmatch(pattern, masked(said)), f"$ {typed}\n{said}"
            requests = (re.findall(r"next: .* --request (\w+)", text) for text in (shown, said))
            self._requests.update(zip(*requests, strict=False))
        return self._process.returncode

    def kill(self):
        os.killpg(self._process.pid, signal.SIGKILL)


def digests(paths):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pypiserver")
def test_the_approved_bytes_reach_each_index_once(project, tmp_path, monkeypatch):
    pytest.importorskip("twine", reason=NEEDS_EXTRA)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tokens = {"INTERNAL_TOKEN": "token-of-internal", "PUBLIC_TOKEN": "token-of-public"}
    internal, public = (Index(tmp_path / name, token) for name, token in tokens.items())
    signers = ""
    for name in ("release", "security"):
        key = tmp_path / name
        signers += f"{name}@example.com {ssh_key(key)}"
    build, sign, killed_job, next_job, afterwards = SESSIONS
    reader = Reader()

    with internal.serving() as one, public.serving() as other:
        profile = FILES[".foundry/profiles.toml"].replace("https://internal.example.com", one)
        profile = profile.replace("https://public.example.com", other)
        profile = profile.replace("https://forge.example/team/pager", str(tmp_path / "origin.git"))
        assert "https:" not in profile
        own = {".foundry/profiles.toml": profile, ".foundry/allowed_signers": signers}
        project.commit(FILES | own | {"Makefile": "test:\n\t@true\n", "pager/__init__.py": ""})
        origin = project.add_origin()
        second = origin.clone("second")
        project.git("config", "foundry.signingKey", tmp_path / "release")
        second.git("config", "foundry.signingKey", tmp_path / "security")

        reader.type(build, project)
        reader.type(sign, second)
        assert internal.uploads == public.uploads == []

        job = tokens | {"CI": "true", "VERSION": "9.9.9", "GIT_FOUNDRY_PARAM_VERSION": "9.9.9"}
        public.on_request = reader.kill
        assert reader.type(killed_job, origin.clone("ci-1", "--depth=1"), **job) == -signal.SIGKILL
        assert (len(internal.uploads), public.uploads) == (2, [])

        public.on_request, public.faults = None, ["refuse", "store, and lose the answer"]
        assert reader.type(next_job, origin.clone("ci-2", "--depth=1"), **job) == 0
        assert reader.type(afterwards, project) == 0

    approved = digests((tmp_path / "candidate").glob("*/*"))
    wheel = "pager-2.1.0-py2.py3-none-any.whl"
    assert sorted(approved) == [wheel, "pager-2.1.0.tar.gz"]
    for index in (internal, public):
        assert digests(index.folder.iterdir()) == approved
        assert (sorted(index.uploads), index.faults) == (sorted(approved), [])
    with zipfile.ZipFile(public.folder / wheel) as archive:
        assert b"\nVersion: 2.1.0\n" in archive.read("pager-2.1.0.dist-info/METADATA")
    assert origin.git("rev-parse", "v2.1.0") == project.git("rev-parse", "main")

    statement = json.loads((tmp_path / "provenance.json").read_text())
    assert {one["name"]: one["digest"]["sha256"] for one in statement["subject"][1:]} == approved
    given = statement["predicate"]["buildDefinition"]["externalParameters"]
    assert (given["repository"], given["params"]) == (origin.path.as_uri(), {"version": "2.1.0"})
    evidence = {one["name"]: one for one in statement["predicate"]["runDetails"]["byproducts"]}
    signed = evidence["approval/sign-off"]["annotations"]["signers"]
    assert signed == ["release@example.com", "security@example.com"]
