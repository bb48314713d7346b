"""The fake's routes and resolvers for `copima portal`: single files, the root tree, and languages."""

from base64 import b64encode

from copima.demo.clock import format_timestamp
from copima.demo.git import Repository
from copima.demo.http import FakeRequest
from copima.demo.query_plan import PlannedField
from copima.demo.resolvers import register_resolver
from copima.demo.rest import create_not_found_error, register_route
from copima.demo.rest_repository import require_repository
from copima.demo.rows import Fields, Row
from copima.demo.schema import SCHEMA_FILES

SCHEMA_FILES.append("portal.graphql")


@register_resolver("Project.repository")
def resolve_repository(request: FakeRequest, project: Row, field: PlannedField) -> Fields:
    return {**project["repository"], "git": project["git"]}


def decode_text_blob(content: bytes) -> str | None:
    return None if b"\0" in content else content.decode(errors="replace")


@register_resolver("Repository.tree")
def resolve_root_tree(request: FakeRequest, repository_fields: Fields, field: PlannedField) -> Fields | None:
    git: Repository = repository_fields["git"]
    for sha in git.resolve_ref(None):
        dates = dict.fromkeys(("authoredDate", "committedDate"), format_timestamp(git.commits[sha].timestamp))
        return {"blobs": [{"name": path} for path in git.get_files() if "/" not in path], "lastCommit": dates}
    return None


@register_route("/projects/{project}/languages")
def get_languages(request: FakeRequest, project: Row) -> Fields:
    require_repository(request, project)
    return {language["name"]: language["share"] for language in project["languages"]}


@register_route("/projects/{project}/repository/files/{path}")
def get_file(request: FakeRequest, project: Row, path: str) -> Fields:
    content = require_repository(request, project).get_files(request.params.get("ref")).get(path)
    if content is None:
        raise create_not_found_error("File")
    return {"file_path": path, "size": len(content), "encoding": "base64", "content": b64encode(content).decode()}
