"""Serve a built site on loopback, and open it in a Chromium that can reach no other host."""

import os
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import sync_playwright

SITE = Path(os.environ.get("PAPERLIB_SITE") or Path(__file__).parents[2] / "book/_build/html").resolve()
WIDE = {"width": 1280, "height": 900}
NARROW = {"width": 390, "height": 844}
WAIT_FOR_LOAD = """async () => {
  await window.MathJax?.startup?.promise;
  await document.fonts.ready;
  await window.bookLayout?.ready;
}"""
# The site observes a resize in one frame, and fits its content in the next.
WAIT_FOR_RESIZE = """async () => {
  await new Promise(requestAnimationFrame);
  for (const animation of document.getAnimations()) animation.finish();
  await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  await new Promise((resolve) => setTimeout(resolve));
}"""


def list_page_names():
    """Return every page's path without its suffix, such as smoothing/theorem_1."""
    names = sorted(path.relative_to(SITE).with_suffix("").as_posix() for path in SITE.rglob("*.html"))
    if "index" not in names:
        raise FileNotFoundError(f"{SITE} has no index.html: run `make book`, or set PAPERLIB_SITE")
    return [name for name in names if not name.startswith("_")]


class RequestHandler(SimpleHTTPRequestHandler):
    def end_headers(self):
        # Under this policy the browser refuses any other origin, and logs an error.
        self.send_header("Content-Security-Policy", "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:")
        self.send_header("Cache-Control", "max-age=3600")
        super().end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(directory):
    """Serve `directory`, and yield its URL with a trailing slash."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def launch_chromium():
    executable = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not executable:
        raise FileNotFoundError("the browser tests need chromium or google-chrome on PATH")
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags.append("--disable-gpu")  # An emulated GPU is slower than software compositing.
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=flags) as browser,
    ):
        yield browser


class SiteClient:
    """One browser tab. `errors` holds the console and script errors since the last `open_page`."""

    def __init__(self, browser, base_url, viewport=NARROW, color_scheme="light"):
        self.base_url = base_url
        self.viewport = viewport
        self.errors = []
        self.page = browser.new_page(viewport=viewport, color_scheme=color_scheme, reduced_motion="reduce")
        self.page.on("console", self._record_console_error)
        self.page.on("pageerror", lambda error: self.errors.append(f"script: {error}"))

    def _record_console_error(self, message):
        # Browsers request a favicon that no page links to.
        if message.type == "error" and not message.location["url"].endswith("/favicon.ico"):
            self.errors.append(f"console: {message.text} ({message.location['url']})")

    def open_page(self, path):
        """Load `path` in the client's viewport, and return the Playwright page once it is laid out."""
        if self.page.viewport_size != self.viewport:
            self.page.evaluate("document.body.style.display = 'none'")  # Skips the previous page's layout.
            self.page.set_viewport_size(self.viewport)
        self.errors.clear()
        self.page.goto(self.base_url + path)
        self.page.evaluate(WAIT_FOR_LOAD)
        return self.page

    def resize(self, viewport):
        """Change the viewport until the next `open_page`."""
        self.page.set_viewport_size(viewport)
        self.page.evaluate(WAIT_FOR_RESIZE)
