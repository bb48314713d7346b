"""Records a crawl with betamax, and replays it through the real spiders.

    GITLAB_TOKEN=… python tests/cassette.py NAME HOST GROUP    records a group of your own GitLab
    python tests/cassette.py                                   records the bundled cassette from the fake again

The token and the host are redacted. The records are not, so Git ignores every cassette except the bundled one.
"""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
from betamax import BaseMatcher, Betamax
from betamax.util import deserialize_prepared_request
from harness import Shell, read_record_lines
from scrapy.core.downloader.handlers.base import BaseDownloadHandler
from scrapy.http import Response

from copima.config.hosts import parse_base_url
from copima.demo import USER_TOKEN, FakeGitLab, World

CASSETTE_DIRECTORY = Path(__file__).parent / "cassettes"
REPLAY_HOST, REPLAY_TOKEN = "http://127.0.0.1:9", "a-token-that-was-redacted"


class JsonBodyMatcher(BaseMatcher):
    name = "json"

    def match(self, request, recorded_request):
        recorded = deserialize_prepared_request(recorded_request)
        return json.loads(request.body or "null") == json.loads(recorded.body or "null")


class CassetteDownloadHandler(BaseDownloadHandler):
    def __init__(self, crawler):
        super().__init__(crawler)
        Betamax.register_request_matcher(JsonBodyMatcher)
        with Betamax.configure() as config:
            config.define_cassette_placeholder("<TOKEN>", os.environ["GITLAB_TOKEN"])
            config.define_cassette_placeholder("<HOST>", os.environ["GITLAB_HOST"])
        self.session = requests.Session()
        self.recorder = Betamax(self.session, cassette_library_dir=str(CASSETTE_DIRECTORY))
        self.recorder.use_cassette(
            os.environ["CASSETTE"], record=os.environ["RECORD"], match_requests_on=["method", "uri", "json"]
        )
        self.recorder.start()

    async def download_request(self, request):
        # The token and the host can be redacted only in an uncompressed body.
        headers = {name.decode(): values[0].decode() for name, values in request.headers.items()}
        headers["Accept-Encoding"] = "identity"
        response = self.session.request(
            request.method, request.url, data=request.body, headers=headers, allow_redirects=False
        )
        response_headers = {
            name: value for name, value in response.headers.items() if not name.lower().startswith("content-")
        }
        return Response(request.url, response.status_code, response_headers, response.content)

    async def close(self):
        self.recorder.stop()
        if os.environ["RECORD"] != "none":
            path = CASSETTE_DIRECTORY / f"{os.environ['CASSETTE']}.json"
            cassette = json.loads(path.read_text())
            for interaction in cassette["http_interactions"]:
                headers = interaction["response"]["headers"]
                interaction["response"]["headers"] = {
                    name: value for name, value in headers.items() if name.lower() != "set-cookie"
                }
            path.write_text(json.dumps(cassette, indent=1) + "\n")


def run_with_cassette(shell, name, group, host=REPLAY_HOST, token=REPLAY_TOKEN, record_mode="none"):
    """Run each step with a concurrency of 1, so that the requests are deterministic. Return record counts by file."""
    handlers = json.dumps({host.partition(":")[0]: "cassette.CassetteDownloadHandler"})
    for step in ("areas", "resources", "users", "repository"):
        settings = "-s", f"DOWNLOAD_HANDLERS={handlers}", "-s", "COPIMA_CONCURRENCY=1", "-s", f"COPIMA_GROUP={group}"
        variables = {"GITLAB_HOST": host, "GITLAB_TOKEN": token, "CASSETTE": f"{name}.{step}", "RECORD": record_mode}
        shell.start_command("crawl", step, *settings, program="scrapy", **variables).wait(3600)
    return {file: len(lines) for file, lines in read_record_lines(shell.output_directory).items()}


def record_cassette(name, host, group, token):
    os.umask(0o077)
    CASSETTE_DIRECTORY.mkdir(exist_ok=True)
    for old_cassette in CASSETTE_DIRECTORY.glob(f"{name}.*json"):
        old_cassette.unlink()
    with TemporaryDirectory() as directory:
        shell = Shell(Path(directory))
        shell.environment = dict(os.environ) | shell.environment | {"COPIMA_RATE_LIMIT": "10"}
        record_counts = run_with_cassette(shell, name, group, host, token, "all")
    if not record_counts:
        sys.exit(f"The crawl stored no records. Check that `copima areas --host {host} --group {group}` works.")
    (CASSETTE_DIRECTORY / f"{name}.expected.json").write_text(
        json.dumps({"group": group, "stored": record_counts}, indent=1) + "\n"
    )
    print(f"Recorded {sum(record_counts.values())} records into {CASSETTE_DIRECTORY}/{name}.*.json")


def record_bundled_cassette():
    world = World()
    project = world.ensure_project("acme/app")
    for kind in ("issues", "merge_requests"):
        world.add_row(
            "reactions", world.add_row("notes", world.add_row(kind, project, labels=[world.add_row("labels", project)]))
        )
    world.add_row("jobs", world.add_row("pipelines", project))
    world.push_commit(project)
    world.create_tag(project, "v1")
    with FakeGitLab(world) as gitlab:
        record_cassette("fake", gitlab.url, "acme", USER_TOKEN)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        record_bundled_cassette()
    elif len(sys.argv) == 4 and os.environ.get("GITLAB_TOKEN"):
        record_cassette(sys.argv[1], parse_base_url(sys.argv[2]), sys.argv[3], os.environ["GITLAB_TOKEN"].strip())
    else:
        sys.exit(__doc__)
