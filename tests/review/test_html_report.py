import html
import json
import os
import re
import shutil
import subprocess
import threading
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from foundry_git.review.report import render_report
from tests.helpers import TIMEOUT_S
from tests.review.support import STEERING

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --dump-dom"
)
# The report runs no script, so it is measured from a page that frames it. A frame takes the
# colour scheme of its element.
FRAMES = """<!doctype html><link rel="icon" href="data:,">
<iframe id="light" src="/report" style="width: 1100px; color-scheme: light"></iframe>
<iframe id="dark" src="/report" style="width: 1100px; color-scheme: dark"></iframe>
<iframe id="phone" src="/report" style="width: 320px"></iframe>
<pre id="found"></pre>
<script>
onload = () => {
  const seen = {};
  for (const frame of document.querySelectorAll("iframe")) {
    const report = frame.contentDocument, root = report.documentElement;
    const style = (element) => frame.contentWindow.getComputedStyle(element);
    report.body.append(Object.assign(report.createElement("script"), {text: "window.ran = true"}));
    const picture = report.querySelector("svg.lineage").getBoundingClientRect();
    seen[frame.id] = {
      ran: frame.contentWindow.ran === true,
      overflows: root.scrollWidth > root.clientWidth,
      pictureWidth: picture.width,
      story: report.querySelector(".story").textContent,
      background: style(root).backgroundColor,
      colours: [".story", ".muted", ".outcome.good", ".outcome.bad", ".pill", "a"].map(
        (selector) => style(report.querySelector(selector)).color),
    };
  }
  found.textContent = JSON.stringify(seen);
};
</script>"""


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.found.append((tag, dict(attrs)))


def luminance(colour):
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(*colours):
    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


def browse(report, profile_dir):
    """What the framing page found, and every path that the browser asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write((report if self.path == "/report" else FRAMES).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*FLAGS.split(), f"--user-data-dir={profile_dir}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        try:
            done = subprocess.run(
                [BROWSER, *flags, f"http://127.0.0.1:{server.server_port}/"],
                capture_output=True,
                text=True,
                timeout=TIMEOUT_S,
            )
        finally:
            server.shutdown()
    found = re.search(r'<pre id="found">(.+?)</pre>', done.stdout, re.DOTALL)
    assert found, done.stderr
    return json.loads(html.unescape(found[1])), set(asked)


@pytest.mark.slow
def test_other_peoples_text_adds_no_element_and_every_link_stays_in_the_page(marked_up):
    report = render_report(marked_up, "html")
    elements = Elements(report).found
    tags = [tag for tag, _ in elements]
    assert not {"script", "img", "link", "iframe", "form", "object", "base"} & set(tags)
    assert tags.count("style") == 1
    ids = {attributes.get("id") for _, attributes in elements}
    for _, attributes in elements:
        assert not [name for name in attributes if name.startswith(("on", "src", "style"))]
        assert "href" not in attributes or attributes["href"].removeprefix("#") in ids
    assert not set(STEERING) & set(report)
    assert "{{ 7 * 7 }}" in report and "<mark>\\u202e</mark>turned" in report


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="chromium is not on the PATH")
def test_in_a_browser_it_is_inert_and_readable_in_light_in_dark_and_on_a_phone(marked_up, tmp_path):
    seen, asked = browse(render_report(marked_up, "html"), tmp_path / "browser")
    assert asked == {"/", "/report"}
    for frame in seen.values():
        assert not frame["ran"], "the policy refuses even a script that got in"
        assert not frame["overflows"] and frame["pictureWidth"] > 240
        assert "<script>document.title='ran'</script>" in frame["story"]
        assert min(contrast(colour, frame["background"]) for colour in frame["colours"]) >= 4.5
    assert luminance(seen["light"]["background"]) > 0.8
    assert luminance(seen["dark"]["background"]) < 0.05
