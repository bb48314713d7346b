"""A fake GitLab with records of every resource, and a mirror of it."""

import hashlib
from collections import defaultdict

from e2e.resources.factories import FACTORIES, GIT_ONLY_RESOURCES, SampleAreas
from fakes.oracle import canonicalize_value, get_expected_records, get_record_key
from harness import Shell, read_gaps, read_records

from copima.demo import ADMIN_TOKEN, FakeGitLab, World
from copima.demo.clock import DAY, HOUR
from copima.demo.permissions import Viewer
from copima.demo.rest_listed_files import serialize_package_files, serialize_release_links
from copima.gitlab.resources import PARENT_RESOURCES, RESOURCES

AREA_RESOURCES = ("groups", "projects")
ALL_API_RESOURCES = ("--with", "all", "--without", ",".join(GIT_ONLY_RESOURCES))


def get_stored_key(resource, record):
    return f"{record['_parent']} {record['path']}" if resource == "commit_files" else get_record_key(resource, record)


def find_resource_files(output_directory, resource):
    """Yield the area path and file path of each `resource` file, except in repository contents and removed areas."""
    for path in output_directory.rglob(f"{resource}.jsonl"):
        directories = path.relative_to(output_directory).parts[:-1]
        if "files" not in directories[2:] and "@" not in "".join(directories):
            yield "/".join(directories), path


def get_file_stem(resource):
    return RESOURCES[resource].file_stem


def read_stored_records(output_directory, resource):
    """Return {(area path, key): record}, and assert that no key is repeated."""
    file_stem, stored = get_file_stem(resource), {}
    for area_path, path in find_resource_files(output_directory, file_stem):
        for record in read_records(path):
            if resource != "file_sizes" or "size" in record:
                key = (area_path, get_stored_key(file_stem, record))
                assert key not in stored, f"{path} repeats {key}"
                stored[key] = canonicalize_value(record)
    return stored


def get_expected_by_resource(gitlab, token):
    """Return {resource: {(area path, key): record}} for `crawl --with all`."""
    expected = defaultdict(dict)
    for area_path, resources in get_expected_records(gitlab, token, with_optional=True).items():
        for resource, by_key in resources.items():
            expected[resource] |= {(area_path, key): record for key, record in by_key.items()}
    expected["file_sizes"] = {key: entry for key, entry in expected["tree"].items() if "size" in entry}
    for key, diff in expected["commit_diffs"].items():
        diff |= {"collapsed": False, "too_large": False, "generated_file": None}
        expected["commit_files"][key] = describe_changed_file(diff)
    for resource, row, fields, content, stored_path in list_linked_files(gitlab, token):
        if (row.area["fullPath"], row.id) in expected[row.kind.name]:
            file = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            file |= {"_file": f"@{resource}/{stored_path}", "_area": row.area.id, "_parent": row.id}
            expected[resource][row.area["fullPath"], fields["id"]] = fields | file
    return expected


def describe_changed_file(diff):
    signs = [line[:1] for line in diff["diff"].split("\n")]
    is_binary = diff["diff"].startswith("Binary files")
    return {
        "path": diff["new_path"],
        "old_path": None,
        "change": "added" if diff["new_file"] else "deleted" if diff["deleted_file"] else "modified",
        "additions": None if is_binary else signs.count("+"),
        "deletions": None if is_binary else signs.count("-"),
        "_area": diff["_area"],
        "_parent": diff["_parent"],
    }


def list_linked_files(gitlab, token):
    """Yield the resource, the parent row, the REST fields, the content and the stored path of each file."""
    world, viewer = gitlab.world, Viewer(gitlab.world.tokens.get(token))
    for package in world.get_rows("packages"):
        for fields, (name, content) in zip(serialize_package_files(package), package["files"] or (), strict=True):
            yield "package_files", package, fields, content, f"{fields['id']}/{name}"
    for release in (each for each in world.get_rows("releases") if viewer.can_read_field(each.area, "repository")):
        for fields in serialize_release_links(release):
            name, url_hash = fields["url"].rpartition("/")[2], hashlib.sha256(fields["url"].encode()).hexdigest()
            yield "release_files", release, fields, name.encode(), f"{fields['id']}-{url_hash[:8]}/{name}"


def get_dependencies(resource):
    """Return `resource` and the resources that it transitively depends on."""
    declaration = RESOURCES[resource]
    parents = {*PARENT_RESOURCES.get(resource, ()), *declaration.parent_resources}
    return {resource}.union(*map(get_dependencies, {*parents, *declaration.dependencies}))


class Scenario:
    def __init__(self, directory, **settings):
        self.world, self.shell = World(), Shell(directory)
        self.world.clock.advance_time(-3 * DAY)
        self.areas, self.gitlab = SampleAreas(self.world, "acme"), FakeGitLab(self.world, **settings)
        self.output_directory = self.shell.output_directory

    def __enter__(self):
        self.shell.set_server(self.gitlab.start(), ADMIN_TOKEN)
        return self

    def __exit__(self, *exception):
        self.gitlab.stop()

    def create_records(self, count, area_count=1):
        """Create `count` records of each resource, but `area_count` groups and projects, which cost many requests."""
        self.world.clock.advance_time(HOUR + 1)  # longer than GitLab's throttles on updatedAt and lastActivityAt
        created = [
            item
            for resource, factory in FACTORIES.items()
            for item in factory.create_records(self.areas, area_count if resource in AREA_RESOURCES else count)
        ]
        self.world.clock.advance_time(HOUR + 1)
        return created

    def run_crawl(self, command="crawl", *options):
        """Run `command` with all resources, and keep the mirror's records from before and after it."""
        self.previously_stored = {
            resource: read_stored_records(self.output_directory, resource) for resource in RESOURCES
        }
        self.result = self.shell.run_command(command, *ALL_API_RESOURCES, *options, expected_exit_code=None)
        return self.load_records()

    def load_records(self):
        self.stored = {resource: read_stored_records(self.output_directory, resource) for resource in RESOURCES}
        self.expected = get_expected_by_resource(self.gitlab, ADMIN_TOKEN)
        return self

    def get_gap_reasons(self, *resources):
        return {gap["reason"] for gap in read_gaps(self.output_directory) if gap["resource"] in resources}

    def get_deleted_keys(self, resource):
        file_stem = get_file_stem(resource)
        return {
            (area_path, get_stored_key(file_stem, entry["record"]))
            for area_path, path in find_resource_files(self.output_directory, "history")
            for entry in read_records(path)
            if entry["resource"] == file_stem and entry["change"] == "gone"
        }

    def get_file_versions(self):
        """Return each file's inode and modification time, which change on a rewrite with the same bytes too."""
        paths = (path for path in self.output_directory.rglob("*") if path.is_file() and ".copima" not in path.parts)
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}
