"""Drives the installed Chromium and Firefox through one interface. Neither can resolve a host name."""

import asyncio
import base64
import json
import shutil
import subprocess
from contextlib import contextmanager
from itertools import count

import aiohttp
from harness import wait_until

CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {"network.dns.disabled": True, "network.proxy.type": 0, "fission.autostart": False}
VIEWPORT_HEIGHT = 900


def find_program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"This test needs {names[0]} on the PATH."
    return path


class Chromium:
    def __init__(self, page):
        self.page, self.requested_urls, self.errors = page, [], []
        page.set_default_timeout(90_000)
        page.on("request", lambda request: self.requested_urls.append(request.url))
        page.on("pageerror", self.errors.append)
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))

    def open_url(self, url, width=1280):
        self.page.set_viewport_size({"width": width, "height": VIEWPORT_HEIGHT})
        self.page.goto("about:blank")
        self.page.goto(url)

    def evaluate_script(self, expression):
        return self.page.evaluate(expression)

    def save_screenshot(self, path):
        self.page.screenshot(path=path, full_page=True)


class Firefox:
    """A WebDriver BiDi client. Playwright sends a command that Firefox ESR does not have."""

    def __init__(self, runner, socket):
        self._runner, self._socket, self._command_ids = runner, socket, count()
        self.requested_urls, self.errors = [], []
        self._send_command("session.new", capabilities={})
        self._send_command("session.subscribe", events=["log.entryAdded", "network.beforeRequestSent"])
        self._context = self._send_command("browsingContext.create", type="tab")["context"]

    def open_url(self, url, width=1280):
        viewport = {"width": width, "height": VIEWPORT_HEIGHT}
        self._send_command("browsingContext.setViewport", context=self._context, viewport=viewport)
        for each in ("about:blank", url):
            self._send_command("browsingContext.navigate", context=self._context, url=each, wait="complete")

    def evaluate_script(self, expression):
        script, target = f"JSON.stringify(({expression}) ?? null)", {"context": self._context}
        result = self._send_command("script.evaluate", expression=script, target=target, awaitPromise=False)
        assert result["type"] == "success", result["exceptionDetails"]["text"]
        return json.loads(result["result"]["value"])

    def save_screenshot(self, path):
        result = self._send_command("browsingContext.captureScreenshot", context=self._context, origin="document")
        path.write_bytes(base64.b64decode(result["data"]))

    def _send_command(self, method, **parameters):
        command_id = next(self._command_ids)
        self._runner.run(self._socket.send_json({"id": command_id, "method": method, "params": parameters}))
        while (message := self._runner.run(self._socket.receive_json(timeout=60))).get("id") != command_id:
            event = message["params"]
            if "request" in event and event["context"] == self._context:
                self.requested_urls.append(event["request"]["url"])
            elif event.get("level") == "error" and event["source"].get("context") == self._context:
                self.errors.append(event["text"])
        assert message["type"] == "success", message
        return message["result"]


@contextmanager
def start_chromium(**context_options):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"), args=CHROMIUM_FLAGS)
        yield Chromium(browser.new_page(**context_options))
        browser.close()


@contextmanager
def start_firefox(profile_directory, preferences=()):
    lines = (
        f"user_pref({json.dumps(n)}, {json.dumps(v)});" for n, v in (FIREFOX_PREFERENCES | dict(preferences)).items()
    )
    (profile_directory / "user.js").write_text("\n".join(lines))
    command = [find_program("firefox", "firefox-esr"), "--headless", "--no-remote", "--remote-debugging-port=0"]
    address_file = profile_directory / "WebDriverBiDiServer.json"

    async def connect_socket():
        session = aiohttp.ClientSession()
        url = f"ws://127.0.0.1:{json.loads(address_file.read_text())['ws_port']}/session"
        return session, await session.ws_connect(url, max_msg_size=0)

    process = subprocess.Popen(
        [*command, "--profile", profile_directory], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        wait_until(lambda: address_file.exists() and address_file.stat().st_size)
        with asyncio.Runner() as runner:
            session, socket = runner.run(connect_socket())
            try:
                yield Firefox(runner, socket)
            finally:
                runner.run(session.close())
    finally:
        process.terminate()
        process.wait()
