"""A real forge on loopback, with one user whose token is made here."""

import json
import os
import pwd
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
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[log]
LEVEL = warn
"""


class Gitea:
    def __init__(self, port, token):
        self.port, self.token = port, token

    def url(self, repository):
        return f"http://dev:{self.token}@127.0.0.1:{self.port}/dev/{repository}.git"

    def request(self, method, path, **body):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        headers = {"Authorization": f"token {self.token}", "Content-Type": "application/json"}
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

    def post(self, path, **body):
        status, text = self.request("POST", path, **body)
        assert status < 300, text
        return json.loads(text)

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
        run("admin", "user", "create", *account, f"--password={secrets.token_hex()}")
        scopes = "--scopes=write:repository,write:user"
        token = run("admin", "user", "generate-access-token", "--username=dev", scopes, "--raw")
        forge = Gitea(port, token.split()[-1])
        with subprocess.Popen([*gitea, "web"], **options) as server:
            try:
                wait_for(lambda: server.poll() is not None or forge.is_up(), "Gitea")
                assert server.poll() is None, "Gitea did not start"
                yield forge
            finally:
                server.kill()
