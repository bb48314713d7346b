"""The optional resources whose records each describe a downloaded file."""

import hashlib
from collections.abc import Iterator
from functools import partial
from urllib.parse import quote, unquote

from copima.gitlab import links
from copima.gitlab.areas import AreaInfo
from copima.gitlab.resources.types import ListedFile, ParentResource, Resource, RestEndpoint
from copima.records import AreaType, Record, get_numeric_id

declare_optional = partial(Resource, is_optional=True)
DOWNLOAD_FIELDS = "id size sha256 _file"
# A bridge only triggers a pipeline, and a commit status reports on another CI system. The job endpoints have neither.
NON_BUILD_TYPES = ("/Ci::Bridge/", "/GenericCommitStatus/")
NOT_STARTED_STATUSES = ("CREATED", "WAITING_FOR_RESOURCE", "PREPARING", "PENDING", "SKIPPED", "MANUAL", "SCHEDULED")


def _extract_uploads(record: Record) -> Iterator[Record]:
    return links.iterate_uploads(record.get("description") or record.get("body") or record.get("content") or "")


def _declare_attachments(owner: AreaType, linking_resources: str) -> RestEndpoint:
    parent = ParentResource(tuple(linking_resources.split()), _extract_uploads, is_immutable=True)
    return RestEndpoint(owner, "uploads/{secret}/{name}", parent=parent, download_path="@attachments/{secret}/{name}")


def _extract_started_job(job: Record) -> Iterator[Record]:
    if not any(job_type in job["id"] for job_type in NON_BUILD_TYPES) and job.get("status") not in NOT_STARTED_STATUSES:
        status = job.get("status")
        version = {"status": status, "created_at": job.get("createdAt"), "is_growing": status == "RUNNING"}
        yield {"id": job["id"], "number": get_numeric_id(job["id"]), **version}


def _extract_release(release: Record) -> Iterator[Record]:
    if release.get("tagName"):  # tagName is null for an account that may not read the code
        yield {"id": release["id"], "tag": release["tagName"]}


def _locate_release_file(release: Record, link: Record, area: AreaInfo, base_urls: tuple[str, ...]) -> ListedFile:
    url = str(link.get("url"))
    path, name = links.find_file_endpoint(url, area, base_urls), unquote(url.partition("?")[0].rpartition("/")[2])
    directory = f"{link['id']}-{hashlib.sha256(url.encode()).hexdigest()[:8]}"  # a link's URL can be edited
    return ListedFile((path,) if path else (), (directory, name))


def _extract_package(package: Record) -> Iterator[Record]:
    if package.get("status") != "ERROR":  # its files cannot be listed (app/finders/packages/package_finder.rb)
        values = {name: package.get(name) for name in ("id", "name", "version", "packageType", "updatedAt")}
        yield values | {"number": get_numeric_id(package["id"])}


def _locate_package_file(package: Record, file: Record, area: AreaInfo, base_urls: tuple[str, ...]) -> ListedFile:
    """Return the download paths of `file`: by format or, since GitLab 18.4, by id (lib/api/package_files.rb)."""
    prefix, file_name = f"/api/v4/projects/{get_numeric_id(area.id)}/packages", str(file.get("file_name"))
    name, version = quote(str(package["name"])), quote(package["version"] or "", safe="")
    directory = {
        "GENERIC": f"generic/{name}/{version}",
        "MAVEN": f"maven/{name}/{version}".removesuffix("/"),
        "NPM": f"npm/{name}/-",
        "PYPI": f"pypi/files/{quote(str(file.get('file_sha256')), safe='')}",
    }.get(package["packageType"])
    paths = [f"{prefix}/{package['number']}/package_files/{quote(str(file['id']), safe='')}/download"]
    if directory and not links.DOT_SEGMENT.search(path := f"{prefix}/{directory}/{quote(file_name, safe='%')}"):
        paths.append(path)
    checksums = ((each, str(file[f"file_{each}"])) for each in ("sha256", "sha1", "md5") if file.get(f"file_{each}"))
    size = file["size"] if isinstance(file.get("size"), int) else None
    return ListedFile(tuple(paths), (str(file["id"]), file_name), size, next(checksums, None))


DOWNLOAD_RESOURCES = (
    # The endpoint exists since GitLab 17.4. Listing a project's uploads would need a Maintainer, so links are followed.
    declare_optional(
        "attachments",
        "resources",
        (
            _declare_attachments("Group", "epics notes milestones wikis"),
            _declare_attachments(
                "Project", "issues merge_requests notes milestones releases snippets snippet_notes wikis"
            ),
        ),
        fields=DOWNLOAD_FIELDS,
        is_raw=True,
        cost="1 for each new attachment",
    ),
    declare_optional(
        "job_logs",
        "resources",
        (
            RestEndpoint(
                "Project",
                "jobs/{number}/trace",
                parent=ParentResource(("jobs",), _extract_started_job, is_immutable=True),
                download_path="@job_logs/{number}.log",
                absent_response="empty",
            ),
        ),
        fields=DOWNLOAD_FIELDS,
        requires_token=True,  # even in a public project, unlike artifacts
        is_raw=True,
        role="Reporter",
    ),
    declare_optional(
        "artifacts",
        "resources",
        (
            RestEndpoint(
                "Project",
                "jobs/{number}/artifacts",
                parent=ParentResource(("jobs",), _extract_started_job, is_immutable=True),
                download_path="@artifacts/{number}.zip",
                absent_response="404",
            ),
        ),
        fields=DOWNLOAD_FIELDS,
        is_raw=True,
        role="Reporter",
    ),
    declare_optional(
        "release_files",
        "resources",
        (
            RestEndpoint(
                "Project",
                "releases/{tag}/assets/links",
                parent=ParentResource(("releases",), _extract_release),
                locate_file=_locate_release_file,
            ),
        ),
        fields="id name url link_type size sha256 _file",
        is_raw=True,
        is_backup=True,
        role="Reporter",
        cost="1 for each release, and 1 for each new file",
    ),
    declare_optional(
        "package_files",
        "resources",
        (
            RestEndpoint(
                "Project",
                "packages/{number}/package_files",
                parent=ParentResource(("packages",), _extract_package),
                locate_file=_locate_package_file,
            ),
        ),
        fields="id package_id file_name created_at size sha256 _file",
        is_raw=True,
        is_backup=True,
        role="Reporter",
        cost="1 for each package, and 1 for each new file",
    ),
)
