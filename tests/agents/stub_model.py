"""Runs a command beside a model that makes scripted tool calls, in a network with nothing else.

Arguments: the script, the log, a port, then the command. This is meant to be the first process of
a new network namespace.

The script is a JSON list of [cue, calls]. The first cue that the user's messages hold chooses the
calls, which are made one a request. A model knows only what its tools tell it: once one has printed
`<NAME=value>`, the value takes the place of `@NAME@` in later calls. When the calls run out, the
log gets a line with the cue and their results. A call that is text is answered with that error.
"""

import json
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from protocols import PROTOCOLS

SCRIPT, LOG, PORT, *COMMAND = sys.argv[1:]


def next_call(said, results):
    for cue, calls in json.loads(Path(SCRIPT).read_text()):
        if not any(cue in text for text in said):
            continue
        if len(results) >= len(calls) or isinstance(calls[len(results)], str):
            with open(LOG, "a") as log:
                print(json.dumps([cue, results]), file=log)
        if len(results) >= len(calls):
            return None
        call = json.dumps(calls[len(results)])
        for name, value in re.findall(r"<([A-Z]+)=(/[^>]*)>", "".join(results)):
            call = call.replace(f"@{name}@", value)
        return json.loads(call)
    return None


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path = self.path.partition("?")[0]
        ending = next(filter(path.endswith, PROTOCOLS), None)
        if not ending:
            self.send_error(404)
            return
        read, answer = PROTOCOLS[ending]
        said, results = read(request)
        # A request that offers no tools is an aside, such as for a title. Codex lists them inline.
        call = next_call(said, results) if request.keys() & {"tools", "tool_choice"} else None
        if isinstance(call, str):
            body = json.dumps(
                {"error": {"code": 400, "type": "invalid_request_error", "message": call}}
            )
            self.send_response(400)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body.encode())
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in answer(f"call_{len(results)}", call):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, f"not a network of its own: {socket.if_nameindex()}"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server = ThreadingHTTPServer(("127.0.0.1", int(PORT)), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.exit(subprocess.call(COMMAND))
