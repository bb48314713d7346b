"""The files of packages and the links of releases.

A package's field `files` is a list of (name, content), and a release's field `links` is a list of URLs.
"""

import hashlib

from copima.demo.http import FakeRequest, FakeResponse
from copima.demo.rest import create_not_found_error, paginate_by_offset, register_route, require_permission
from copima.demo.rows import Fields, Row
from copima.demo.schema import SCHEMA_FILES

MAX_FILES_PER_ROW = 1000  # this makes the ids unique
SCHEMA_FILES.append("backup.graphql")


def serialize_package_files(package: Row) -> list[Fields]:
    return [
        {"id": package.number * MAX_FILES_PER_ROW + index, "package_id": package.number}
        | {"created_at": package["createdAt"], "file_name": name, "size": len(content)}
        | {"file_md5": None, "file_sha1": None, "file_sha256": hashlib.sha256(content).hexdigest()}
        for index, (name, content) in enumerate(package["files"] or ())
    ]


def serialize_release_links(release: Row) -> list[Fields]:
    return [
        {"id": release.number * MAX_FILES_PER_ROW + index, "name": f"Asset {index}", "url": url, "link_type": "other"}
        for index, url in enumerate(release["links"] or ())
    ]


def find_package(request: FakeRequest, project: Row, number: str) -> Row:
    require_permission(request, project, "packages")
    for package in project.get_list("packages"):
        if str(package.number) == number:
            return package
    raise create_not_found_error("Package")


@register_route("/projects/{project}/packages/{number}/package_files")
def list_package_files(request: FakeRequest, project: Row, number: str) -> FakeResponse:
    return paginate_by_offset(request, serialize_package_files(find_package(request, project, number)), dict)


@register_route("/projects/{project}/packages/{number}/package_files/{file}/download", recent=True)
def download_package_file(request: FakeRequest, project: Row, number: str, file_id: str) -> bytes:
    content: bytes = find_package(request, project, number)["files"][int(file_id) % MAX_FILES_PER_ROW][1]
    return content


@register_route("/projects/{project}/packages/generic/{name}/{version}/{file}")
def download_generic_file(request: FakeRequest, project: Row, name: str, version: str, file_name: str) -> bytes:
    """Serve the newest file named `file_name` in the package `name` at `version`."""
    require_permission(request, project, "packages")
    for package in project.get_list("packages"):
        files: dict[str, bytes] = dict(package["files"] or ())
        if (package["packageType"], package["name"], package["version"]) == (
            "GENERIC",
            name,
            version,
        ) and file_name in files:
            return files[file_name]
    raise create_not_found_error("Package")


@register_route("/projects/{project}/releases/{tag}/assets/links")
def list_release_links(request: FakeRequest, project: Row, tag_name: str) -> FakeResponse:
    require_permission(request, project, "releases")
    for release in project.get_list("releases"):
        if release["tagName"] == tag_name:
            return paginate_by_offset(request, serialize_release_links(release), dict)
    raise create_not_found_error("Release")
