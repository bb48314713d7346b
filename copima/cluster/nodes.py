"""The client for a scrapyd daemon's HTTP API and log directory."""

import base64
import netrc
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlencode, urlsplit

import orjson

from copima.cluster import reports
from copima.config.hosts import is_loopback
from copima.config.load import Config
from copima.config.options import Options
from copima.exceptions import CopimaError, UsageError
from copima.network.client import send_request
from copima.network.connection import ConnectionConfig
from copima.network.errors import NetworkError, TlsError

DEFAULT_PORT = 6800
REQUEST_TIMEOUT_SECONDS = 10
# Before a project's first job, the daemon starts a process to list its spiders.
SCHEDULING_TIMEOUT_SECONDS = 120


class NodeUnreachableError(CopimaError):
    """The node is unavailable, possibly only temporarily."""


@dataclass(frozen=True)
class FetchedReport:
    fields: dict[str, Any]
    # Measured with the node's clock.
    age_seconds: float


def parse_node_url(text: str) -> str:
    text = text.strip()
    if "@" in text:
        raise UsageError("--node contains a password. Set it in ~/.netrc, or in SCRAPYD_USERNAME and SCRAPYD_PASSWORD.")
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        has_valid_syntax = text.isascii() and text.isprintable() and " " not in text and not url.query
        if url.scheme in ("http", "https") and url.hostname and has_valid_syntax:
            port = f":{DEFAULT_PORT}" if url.port is None and "://" not in text else ""
            return f"{url.scheme}://{url.netloc.lower()}{port}{url.path.rstrip('/')}"
    raise UsageError(f"--node {text[:80]!r} is not a valid URL. Pass one such as http://node1:{DEFAULT_PORT}.")


def _read_credentials(hostname: str) -> str | None:
    """Return USER:PASSWORD from the sources that scrapyd and scrapyd-deploy use."""
    with suppress(OSError, netrc.NetrcParseError):
        if entry := netrc.netrc().authenticators(hostname):
            return f"{entry[0]}:{entry[2]}"
    user = os.environ.get("SCRAPYD_USERNAME")
    return f"{user}:{os.environ.get('SCRAPYD_PASSWORD', '')}" if user else None


class Node:
    def __init__(self, address: str, project: str, connection: ConnectionConfig) -> None:
        self.url, self.project = parse_node_url(address), project
        hostname = urlsplit(self.url).hostname or ""
        self._connection = replace(connection, use_proxy=not is_loopback(hostname))
        self._headers = {}
        if credentials := _read_credentials(hostname):
            self._headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"

    def _fetch_json(self, path: str, form: dict[str, str] | None = None) -> tuple[Any, Mapping[str, str]]:
        """Return the parsed body and the headers. The body is None after a 404 or if it is not JSON."""
        timeout_seconds = SCHEDULING_TIMEOUT_SECONDS if form else REQUEST_TIMEOUT_SECONDS
        try:
            response = send_request(
                self._connection,
                f"{self.url}/{path}",
                timeout_seconds=timeout_seconds,
                headers=self._headers,
                form=form,
            )
        except TlsError:
            raise
        except NetworkError as error:
            raise NodeUnreachableError(f"{self.url} is unreachable: {error.summary}") from None
        if response.status in (401, 403):
            raise UsageError(
                f"{self.url} rejected the user name or password (HTTP {response.status}). "
                "Set them in ~/.netrc, or in SCRAPYD_USERNAME and SCRAPYD_PASSWORD."
            )
        if location := response.headers.get("location"):
            raise UsageError(
                f"{self.url} redirects to {location.partition('?')[0][:200]}. Pass the final URL to --node."
            )
        if response.status not in (200, 404):
            raise NodeUnreachableError(f"{self.url} responds with HTTP {response.status}")
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(response.body) if response.status == 200 else None, response.headers
        return None, response.headers

    def _call_api(self, path: str, form: dict[str, str] | None = None) -> dict[str, Any]:
        result, _ = self._fetch_json(path, form)
        if not isinstance(result, dict) or "status" not in result:
            raise UsageError(f"{self.url} is not a scrapyd. Check the URL and the port.")
        if result["status"] != "ok":
            message = str(result.get("message")).strip()
            if message == f"project '{self.project}' not found":
                raise UsageError(f"{self.url} has no project {self.project}. Deploy it there with scrapyd-deploy.")
            raise UsageError(f"{self.url} rejected the request: {message[-300:]}. See scrapyd's log there.")
        return result

    def list_jobs(self) -> dict[str, str]:
        """Return pending, running or finished by job id. For a job listed twice, the active state has precedence."""
        jobs_by_state = self._call_api(f"listjobs.json?{urlencode({'project': self.project})}")
        return {
            job["id"]: state for state in ("finished", "pending", "running") for job in jobs_by_state.get(state, ())
        }

    def schedule_job(self, spider: str, job_id: str, arguments: dict[str, str]) -> None:
        # `project` is scrapyd's own parameter, and the names of spider arguments are case-insensitive.
        spider_arguments = {name.upper() if name == "project" else name: value for name, value in arguments.items()}
        self._call_api("schedule.json", spider_arguments | {"project": self.project, "spider": spider, "jobid": job_id})

    def cancel_job(self, job_id: str) -> None:
        self._call_api("cancel.json", {"project": self.project, "job": job_id})

    def get_log_url(self, spider: str, job_id: str) -> str:
        return f"{self.url}/logs/{self.project}/{spider}/{job_id}.log"

    def fetch_report(self, job_id: str) -> FetchedReport | None:
        fields, headers = self._fetch_json(f"logs/{self.project}/{reports.DIRECTORY_NAME}/{job_id}.json")
        if not isinstance(fields, dict):
            return None
        if fields.get("format") != reports.FORMAT_VERSION:
            raise UsageError(f"{self.url} runs another version of copima. Install the same version on both machines.")
        try:
            now, modified_at = (parsedate_to_datetime(headers.get(name, "")) for name in ("date", "last-modified"))
        except ValueError:
            return FetchedReport(fields, float("inf"))
        return FetchedReport(fields, (now - modified_at).total_seconds())


def create_node_connection(config: Config) -> ConnectionConfig:
    """Return the settings for requests to scrapyd: the proxies and the CAs, but nothing that is specific to GitLab."""
    # A --ca-file on the command line is a path on the nodes.
    ca_file = None if config.sources.get("ca_file") == "command line" else config.options.ca_file
    return ConnectionConfig.from_options(Options(ca_file=ca_file))
