"""Writes a mirror from given records without a crawl, for the tests of commands that only read one."""

import hashlib
import json
import tarfile
from itertools import count

from harness import SHARED_DIRECTORY

from copima.gitlab.resources import PARENT_RESOURCES, RESOURCES, get_stored_resources
from copima.planning.access import AccessContext, FetchOptions
from copima.records import INSTANCE
from copima.storage.lines import measure_file, read_lines
from copima.storage.manifest import Manifest, StepStatus, write_manifest
from copima.storage.paths import get_area_directory
from copima.storage.reader import open_mirror
from copima.storage.state import (
    AreaState,
    Checkpoint,
    MirrorState,
    StateHeader,
    StoredGap,
    StreamView,
    write_snapshot,
)

HOST = "https://gitlab.example.com"
CREATED_AT, CRAWLED_AT, CRAWL_SECONDS = "2026-01-05T10:00:00Z", "2026-07-15T12:00:00Z", 1_784_116_800
FEATURES = ("issues", "merge_requests", "repository", "builds", "snippets", "wiki", "releases")
OPTIONAL_RESOURCES = ("wikis", "attachments", "project_features")
ALICE = {"id": "gid://gitlab/User/1", "username": "alice"}


class MirrorBuilder:
    """Builds a mirror. By default, each stream is complete, and each area and feature is public."""

    def __init__(self, root):
        self.root, self._numbers = root, count(100)
        options = FetchOptions(children=tuple(sorted(PARENT_RESOURCES)))
        header = StateHeader(id="test", host=HOST, contexts=[AccessContext("1")])
        header.checkpoints[1] = Checkpoint(CRAWLED_AT, CRAWL_SECONDS, options=options)
        self.state, self.records, self.area_ids = MirrorState(header), {}, {"": INSTANCE}
        steps = dict.fromkeys(
            ("areas", "users", "resources", "repository"), StepStatus("complete", 1, CRAWLED_AT, CRAWLED_AT)
        )
        self.manifest = Manifest(format=header.format, id=header.id, host=HOST, accounts=["1"], steps=steps)
        self._complete_streams(INSTANCE)
        self.add_record("", "users", **ALICE, name="Alice Example", state="active")

    def add_group(self, path, **fields):
        return self._add_area("Group", path, {"webUrl": f"{HOST}/groups/{path}"} | fields)

    def add_project(self, path, access_levels=(), **fields):
        project = self._add_area("Project", path, {"webUrl": f"{HOST}/{path}", "publicJobs": True} | fields)
        levels = dict.fromkeys(FEATURES, "enabled") | dict(access_levels)
        self.add_record(path, "project_features", **{f"{name}_access_level": level for name, level in levels.items()})
        return project

    def add_record(self, path, resource, /, **fields):
        record = {"id": f"gid://gitlab/Record/{next(self._numbers)}", "_area": self.area_ids[path]} | fields
        self.get_records(path, resource).append(record)
        return record

    def add_thread(self, path, resource="issues", **fields):
        number = len(self.get_records(path, resource)) + 1
        defaults = {"iid": str(number), "title": f"Thread {number}", "state": "opened", "confidential": False}
        return self.add_record(path, resource, **defaults | {"author": ALICE, "createdAt": CREATED_AT} | fields)

    def add_note(self, thread, body, **fields):
        defaults = {"body": body, "system": False, "internal": False, "author": ALICE, "createdAt": CREATED_AT}
        return self.add_record(
            self.state.areas[thread["_area"]].path, "notes", _parent=thread["id"], **defaults | fields
        )

    def add_attachment(self, path, name, content):
        """Add an attachment to the area `path`, and return its link for use in a text."""
        key = f"{next(self._numbers):032}/{name}"
        file = self.root / get_area_directory(path) / "@attachments" / key
        file.parent.mkdir(parents=True)
        file.write_bytes(content)
        digest = hashlib.sha256(content).hexdigest()
        self.add_record(path, "attachments", id=key, size=len(content), sha256=digest, _file=f"@attachments/{key}")
        return f"/uploads/{key}"

    def add_gap(self, path, resource, reason, key=None, detail="HTTP 403", code=None):
        self.get_stream(path, resource).add_gap(StoredGap(reason, detail, CRAWLED_AT, key, code))

    def get_records(self, path, resource):
        return self.records.setdefault((self.area_ids[path], resource), [])

    def get_stream(self, path, resource):
        return self.state.get_stream(self.area_ids[path], resource)

    def write_mirror(self):
        """Write the files that have changed, and return the root directory."""
        for (area_id, resource), records in self.records.items():
            path = self.root / self.state.areas[area_id].get_file_name(resource)
            content = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()
            path.parent.mkdir(parents=True, exist_ok=True)
            if b"".join(read_lines(path)) != content:
                path.write_bytes(content)
            self.state.get_stream(area_id, resource).file = measure_file(path)
        (self.root / "@state").mkdir(exist_ok=True)
        write_snapshot(self.root, self.state)
        write_manifest(self.root, self.manifest)
        return self.root

    def _add_area(self, kind, path, fields):
        area_id = self.area_ids[path] = f"gid://gitlab/{kind}/{next(self._numbers)}"
        self.state.areas[area_id] = AreaState(area_id, path, get_area_directory(path))
        self._complete_streams(area_id)
        record = {"id": area_id, "name": path.rpartition("/")[2], "fullPath": path, "visibility": "public"} | fields
        for each in ("", path):
            self.get_records(each, f"{kind.lower()}s").append(record)
        return record

    def _complete_streams(self, area_id):
        for name in get_stored_resources(area_id) & RESOURCES.keys():
            if name in OPTIONAL_RESOURCES or not RESOURCES[name].is_optional:
                self.state.get_stream(area_id, name).set_view(StreamView(checkpoint_id=1))


def extract_real_mirror(name, directory):
    """Extract the mirror `name`: "owner" or "visitor", one GitLab crawled as a group's Owner or anonymously."""
    with tarfile.open(SHARED_DIRECTORY / "gitlab" / "mirrors" / f"{name}.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    return directory / name


def add_access_levels(owner_root, visitor_root):
    """Derive project_features, which the real mirrors predate, from the projects in `visitor_root`."""
    mirror = open_mirror(owner_root)
    projects = map(json.loads, read_lines(visitor_root / "projects.jsonl"))
    checkpoint_id = max(checkpoints := mirror.state.header.checkpoints) + 1
    crawl_time = max(checkpoint.refreshed_at or 0 for checkpoint in checkpoints.values())
    checkpoints[checkpoint_id] = Checkpoint(CRAWLED_AT, refreshed_at=crawl_time)
    for project in projects:
        level = "enabled" if project["issuesEnabled"] else "private"
        record = {"id": project["id"], "_area": project["id"]} | {f"{name}_access_level": level for name in FEATURES}
        path = mirror.get_directory(project["id"]) / "project_features.jsonl"
        path.write_text(json.dumps(record) + "\n")
        stream = mirror.state.get_stream(project["id"], "project_features")
        stream.file, stream.views = measure_file(path), (StreamView(checkpoint_id=checkpoint_id),)
    (owner_root / "@state").mkdir(exist_ok=True)
    write_snapshot(owner_root, mirror.state)
