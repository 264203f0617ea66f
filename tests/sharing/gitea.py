"""A real forge on loopback, whose accounts and tokens are made here. `dev` is its admin."""

import base64
import json
import os
import pwd
import re
import secrets
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from tests.helpers import TIMEOUT_S, wait_for

_CONFIG = """
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 60000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2$1000$32
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[log]
LEVEL = warn
logger.access.MODE = access
[log.access]
MODE = file
LEVEL = info
FILE_NAME = {folder}/access.log
"""
_SCOPES = ["write:repository", "write:issue", "read:organization", "read:user"]


class Gitea:
    """The server, as one account reaches it."""

    def __init__(self, port, token, log=None, password=None):
        self.port, self.token, self.log, self.password = port, token, log, password
        self._accounts, self._read_bytes = {"dev": self}, 0

    def account(self, name):
        """Return the server as that account, which is made when it is first asked for."""
        if name not in self._accounts:
            new = self._accounts[name] = Gitea(self.port, None, password=secrets.token_hex())
            login = {"username": name, "email": f"{name}@example.com", "password": new.password}
            self.post("/admin/users", **login, must_change_password=False)
            new.name = name
            new.token = new.new_token(_SCOPES)
        return self._accounts[name]

    def new_token(self, scopes):
        by_password = Gitea(self.port, None)
        by_password.basic = base64.b64encode(f"{self.name}:{self.password}".encode()).decode()
        path = f"/users/{self.name}/tokens"
        return by_password.post(path, name=secrets.token_hex(4), scopes=scopes)["sha1"]

    def requests_of_tea(self):
        """List those since the last call. The log lags, so wait for a later request to show."""
        mark = secrets.token_hex()
        self.get(f"/version?{mark}")
        wait_for(lambda: mark in self.log.read_text(), "Gitea's log")
        text = self.log.read_text()
        text, self._read_bytes = text[self._read_bytes :], text.index(mark)
        return re.findall(r'"(\w+ /api/v1/[^ ?]*).* "(?:tea|Go-http)[^"]*"$', text, re.MULTILINE)

    def url(self, repository):
        return f"http://dev:{self.token}@127.0.0.1:{self.port}/dev/{repository}.git"

    def request(self, method, path, **body):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        login = f"token {self.token}" if self.token else f"Basic {self.basic}"
        headers = {"Authorization": login, "Content-Type": "application/json"}
        try:
            connection.request(method, f"/api/v1{path}", json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def get(self, path):
        status, text = self.request("GET", path)
        assert status == 200, text
        return json.loads(text)

    def send(self, method, path, **body):
        status, text = self.request(method, path, **body)
        assert status < 300, text
        return json.loads(text or "null")

    def post(self, path, **body):
        return self.send("POST", path, **body)

    def wait_for_first_push(self, path):
        """Gitea notes a push in the background. Until then, it answers 404 about pull requests."""
        wait_for(lambda: not self.get(path)["empty"], "Gitea to see the push")

    def is_up(self):
        with suppress(ConnectionError):
            return self.request("GET", "/version")[0] == 200
        return False


@contextmanager
def running(program):
    program = Path(program).resolve()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="gitea-", ignore_cleanup_errors=True) as folder:
        config = Path(folder, "app.ini")
        config.write_text(_CONFIG.format(folder=folder, port=port))
        user, options = pwd.getpwuid(os.getuid()), {}
        if user.pw_uid == 0:  # Gitea refuses to run as root
            user = pwd.getpwnam("nobody")
            options = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            for path in (folder, config):
                os.chown(path, user.pw_uid, user.pw_gid)
        search = os.pathsep.join([str(program.parent), os.defpath])  # it brings its own Git
        options |= {"cwd": folder, "env": {"HOME": folder, "USER": user.pw_name, "PATH": search}}
        gitea = [program, "--config", config]

        def run(*args):
            done = subprocess.run([*gitea, *args], capture_output=True, text=True, **options)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        run("migrate")
        account = ("--username=dev", "--email=dev@example.com", "--must-change-password=false")
        run("admin", "user", "create", "--admin", *account, f"--password={secrets.token_hex()}")
        scopes = "--scopes=all"
        token = run("admin", "user", "generate-access-token", "--username=dev", scopes, "--raw")
        forge = Gitea(port, token.split()[-1], Path(folder, "access.log"))
        with subprocess.Popen([*gitea, "web"], **options) as server:
            try:
                wait_for(lambda: server.poll() is not None or forge.is_up(), "Gitea")
                assert server.poll() is None, "Gitea did not start"
                yield forge
            finally:
                server.kill()
