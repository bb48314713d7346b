"""Starts scrapyd daemons on loopback with copima installed, and deploys the project to them with scrapyd-deploy."""

import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from e2e.service.installation import BIN_DIRECTORY, copy_source, get_installed_python
from harness import CHECKOUT_DIRECTORY, wait_until

# Distinguishes the deployed egg from the installed package.
EGG_VERSION = "99.0"
SCRAPYD_CONFIG = """
[scrapyd]
bind_address = 127.0.0.1
http_port = {port}
poll_interval = 0.2
jobs_dir = jobs
"""


def copy_checkout(directory):
    """Copy the source tree to `directory`, with the version EGG_VERSION."""
    copy_source(directory)
    with (directory / "copima" / "__init__.py").open("a") as file:
        file.write(f'__version__ = "{EGG_VERSION}"\n')
    return directory


class ScrapydDaemon:
    def __init__(self, directory, **environment):
        directory.mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.directory, self.url = directory, f"http://127.0.0.1:{port}"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(directory), **environment}
        (directory / "scrapyd.conf").write_text(SCRAPYD_CONFIG.format(port=port))
        self._processes = []

    def start(self):
        with (self.directory / "daemon.log").open("ab") as log:
            self.process = subprocess.Popen(
                [get_installed_python(), BIN_DIRECTORY / "scrapyd", "--pidfile="],
                cwd=self.directory,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes.append(self.process)
        wait_until(self._is_listening)
        return self

    def _is_listening(self):
        assert self.process.poll() is None, (self.directory / "daemon.log").read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2]))):
            return True

    def deploy_egg(self, checkout):
        configuration = (CHECKOUT_DIRECTORY / "scrapy.cfg").read_text()
        (checkout / "scrapy.cfg").write_text(configuration.replace("http://127.0.0.1:6800", self.url))
        environment = {name: value for name, value in self.environment.items() if name != "SCRAPY_SETTINGS_MODULE"}
        result = subprocess.run(
            [BIN_DIRECTORY / "scrapyd-deploy"], cwd=checkout, env=environment, capture_output=True, text=True
        )
        assert '"status": "ok"' in result.stdout, result.stdout + result.stderr
        return self

    def fetch_text(self, path, **form):
        with build_opener(ProxyHandler({})).open(f"{self.url}/{path}", urlencode(form).encode() or None) as response:
            return response.read().decode()

    def list_jobs(self, state):
        return [job["id"] for job in json.loads(self.fetch_text("listjobs.json"))[state]]

    def schedule_job(self, spider, **arguments):
        return json.loads(self.fetch_text("schedule.json", project="copima", spider=spider, **arguments))["jobid"]

    def wait_for_report(self, job):
        wait_until(lambda: job in self.list_jobs("finished"))
        return json.loads(self.fetch_text(f"logs/copima/reports/{job}.json"))

    def kill(self, with_jobs=True):
        """Send SIGKILL to the daemon and, if `with_jobs` is true, to its job processes."""
        (os.killpg if with_jobs else os.kill)(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def close(self):
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
