"""Runs one of the tools that copima is compared with: python peers.py TOOL URL OUTPUT_DIRECTORY [--repositories]

It writes JSONL files to the output directory, and its request count to requests.txt there.
"""

import json
import os
import sys
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import gitlab
import requests

THREAD_COUNT = 8
LIST_OPTIONS: dict[str, Any] = {"iterator": True, "per_page": 100}


class JsonlWriter:
    def __init__(self, directory: Path) -> None:
        self.output_directory, self._lock = directory, threading.Lock()

    def write_records(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        text = "".join(json.dumps(record) + "\n" for record in records)
        with self._lock, (self.output_directory / f"{name}.jsonl").open("a") as file:
            file.write(text)

    def fetch_list(self, name: str, manager: Any, **options: Any) -> list[Any]:
        with suppress(gitlab.GitlabListError):
            objects = list(manager.list(**LIST_OPTIONS, **options))
            self.write_records(name, (item.attributes for item in objects))
            return objects
        return []


def run_python_gitlab(url: str, token: str, writer: JsonlWriter, includes_repositories: bool) -> None:
    """Fetch every list, and the notes of each issue and merge request, as separate tasks on a thread pool."""
    client = gitlab.Gitlab(url, private_token=token, retry_transient_errors=True)
    groups, projects = (
        writer.fetch_list("groups", client.groups, all_available=True),
        writer.fetch_list("projects", client.projects),
    )
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        thread_lists = [
            pool.submit(writer.fetch_list, name, manager)
            for project in projects
            for name, manager in (("issues", project.issues), ("merge_requests", project.mergerequests))
        ]
        repositories = projects if includes_repositories else []
        futures = [pool.submit(writer.fetch_list, "commits", each.commits, with_stats=True) for each in repositories]
        for areas, names in (
            (groups + projects, ("members", "labels", "milestones")),
            (projects, ("pipelines", "releases")),
            (repositories, ("branches", "tags")),
        ):
            futures += [pool.submit(writer.fetch_list, name, getattr(area, name)) for area in areas for name in names]
        futures += [
            pool.submit(writer.fetch_list, "notes", thread.notes)
            for thread_list in thread_lists
            for thread in thread_list.result()
        ]
    for future in futures:
        future.result()


def run_perceval(url: str, token: str, writer: JsonlWriter, includes_repositories: bool) -> None:
    """Fetch projects concurrently. Perceval reads one project per run, so python-gitlab lists the projects."""
    from perceval.backends.core.gitlab import GitLab

    def fetch_project(path: str) -> None:
        owner, _, name = path.rpartition("/")
        backend = GitLab(owner.replace("/", "%2F"), name, token, base_url=url)
        for category in ("issue", "merge_request"):
            items = [item["data"] for item in backend.fetch(category=category)]
            writer.write_records("notes", (note for item in items for note in item.pop("notes_data")))
            writer.write_records(f"{category}s", items)

    projects = gitlab.Gitlab(url, private_token=token).projects.list(**LIST_OPTIONS)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(fetch_project, [project.path_with_namespace for project in projects]))


def main(tool: str, url: str, directory: str, *flags: str) -> None:
    request_urls: list[str | None] = []
    original_send = requests.Session.send

    def count_and_send(
        session: requests.Session, request: requests.PreparedRequest, **options: Any
    ) -> requests.Response:
        request_urls.append(request.url)
        return original_send(session, request, **options)

    requests.Session.send = count_and_send  # type: ignore[method-assign]
    Path(directory).mkdir()
    {"python-gitlab": run_python_gitlab, "perceval": run_perceval}[tool](
        url, os.environ["GITLAB_TOKEN"], JsonlWriter(Path(directory)), "--repositories" in flags
    )
    Path(directory, "requests.txt").write_text(str(len(request_urls)))


if __name__ == "__main__":
    main(*sys.argv[1:])
