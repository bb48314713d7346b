"""Git and Git LFS over HTTP, for the repositories that are on disk."""

import re
from urllib.parse import unquote

import orjson

from copima.demo.disk_repository import DiskRepository
from copima.demo.http import FakeRequest, FakeResponse, HttpError
from copima.demo.rest import ROUTES, register_route
from copima.demo.rows import EXTERNAL_URL, Fields, Row

GIT_URL = r"/(?P<path>(?!api/).+?)(?P<wiki>(?:\.wiki)?)\.git/"
NOT_FOUND = "The project you were looking for could not be found or you don't have permission to view it."
STORAGE_SIGNATURE = "signed"


def create_refusal(status: int, text: str) -> HttpError:
    error = HttpError(status)
    error.reply = FakeResponse(status, text.encode(), {"Content-Type": "text/plain; charset=utf-8"})
    return error


def record_download(request: FakeRequest, project: Row) -> None:
    """Record a download, and reject it if the account exceeds the limit on distinct non-public projects."""
    user, limit = request.viewer.user, request.settings.download_limit
    if user and limit is not None and request.viewer.role != "admin" and project["visibility"] != "public":
        (downloaded := user.fields.setdefault("downloadedProjects", set())).add(project.number)
        if len(downloaded) > limit:
            raise create_refusal(403, "You are not allowed to download code from this project.")


def find_repository(request: FakeRequest, path: str, wiki_suffix: str) -> tuple[Row, DiskRepository | None]:
    """Apply the checks of lib/gitlab/git_access.rb. The repository is None if it has no commit."""
    if request.token and (not request.viewer.user or not request.headers.get("authorization", "").startswith("Basic ")):
        raise create_refusal(401, "HTTP Basic: Access denied. If a password was provided, it was incorrect.")
    if not request.settings.serves_git:
        raise create_refusal(403, "Git access over HTTP is not allowed")
    area = request.world.find_area(unquote(path))
    if not area or not request.viewer.can_see_row(area) or not (wiki_suffix or area.type == "Project"):
        raise create_refusal(404, NOT_FOUND) if request.token else create_refusal(401, "HTTP Basic: Access denied.")
    if not request.viewer.can_read_field(area, "wikis" if wiki_suffix else "repository"):
        subject = "files from this wiki" if wiki_suffix else "code from this project"
        raise create_refusal(403, f"You are not allowed to download {subject}.")
    repository = area["wikiGit" if wiki_suffix else "git"]
    if not repository:
        raise create_refusal(404, "A repository for this project does not exist yet.")
    if not wiki_suffix:
        record_download(request, area)
    return area, repository if isinstance(repository, DiskRepository) else None


def advertise_refs(request: FakeRequest, path: str, wiki_suffix: str) -> FakeResponse:
    _, repository = find_repository(request, path, wiki_suffix)
    refs = repository.run_git("upload-pack", "--stateless-rpc", "--advertise-refs", ".") if repository else b"0000"
    headers = {"Content-Type": "application/x-git-upload-pack-advertisement"}
    return FakeResponse(200, b"001e# service=git-upload-pack\n0000" + refs, headers)


def upload_pack(request: FakeRequest, path: str, wiki_suffix: str) -> FakeResponse:
    _, repository = find_repository(request, path, wiki_suffix)
    assert repository
    pack = repository.run_git("upload-pack", "--stateless-rpc", ".", stdin=request.body)
    return FakeResponse(200, pack, {"Content-Type": "application/x-git-upload-pack-result"})


def list_lfs_links(request: FakeRequest, path: str, wiki_suffix: str) -> FakeResponse:
    def describe_object(oid: str, size: int) -> Fields:
        if not repository or oid not in repository.lfs_objects:
            error = {"code": 404, "message": "Object does not exist on the server or you don't have permissions"}
            return {"oid": oid, "size": size, "error": error}
        action: Fields = {"href": f"{EXTERNAL_URL}/{path}.git/gitlab-lfs/objects/{oid}"}
        action["header"] = {"Authorization": request.headers.get("authorization", "")}
        if origin := request.settings.storage_origin:
            action = {"href": f"{origin}/lfs/{project.number}/{oid}?X-Amz-Signature={STORAGE_SIGNATURE}"}
        return {"oid": oid, "size": size, "actions": {"download": action}}

    project, repository = find_repository(request, path, wiki_suffix)
    objects = [describe_object(each["oid"], each["size"]) for each in orjson.loads(request.body)["objects"]]
    return FakeResponse(200, {"objects": objects}, {"Content-Type": "application/vnd.git-lfs+json"})


def download_lfs_object(request: FakeRequest, path: str, wiki_suffix: str, oid: str) -> bytes:
    _, repository = find_repository(request, path, wiki_suffix)
    if not repository or oid not in repository.lfs_objects:
        raise HttpError(404, message="404 Not found")
    return repository.lfs_objects[oid]


@register_route("/{number}/{oid}", root="/lfs")
def download_stored_lfs_object(request: FakeRequest, number: str, oid: str) -> FakeResponse:
    if request.token or request.params.get("X-Amz-Signature") != STORAGE_SIGNATURE:
        return FakeResponse(403, "<Error><Code>AccessDenied</Code></Error>")
    return FakeResponse(body=request.world.tables["projects"][int(number)]["git"].lfs_objects[oid])


for method, endpoint, handler in (
    ("GET", "info/refs", advertise_refs),
    ("POST", "git-upload-pack", upload_pack),
    ("POST", "info/lfs/objects/batch", list_lfs_links),
    ("GET", r"gitlab-lfs/objects/(?P<oid>\w+)", download_lfs_object),
):
    ROUTES.append((method, endpoint, re.compile(GIT_URL + endpoint), handler))
