"""Shares, tokens, deploy keys, approval rules and settings: their record types, resolvers and REST routes."""

from collections.abc import Callable
from functools import partial

from copima.demo.authorizations import list_shares
from copima.demo.http import FakeRequest, FakeResponse, HttpError
from copima.demo.optional_types import add_id_offset, declare_optional_type
from copima.demo.query_plan import PlannedField
from copima.demo.record_types import declare_record_type
from copima.demo.resolvers import register_resolver
from copima.demo.rest import register_route, require_permission, require_user
from copima.demo.rest_records import paginate_rows, serialize_area, serialize_user
from copima.demo.rows import Fields, Row
from copima.demo.schema import SCHEMA_FILES
from copima.demo.world import USER_FIELDS

SCHEMA_FILES.append("access.graphql")
# The value of each field that a client must never store.
SECRET = "secret-value"
RESOURCE_TOKEN_ID_OFFSET = 2_000_000


def create_token_defaults(row: Row) -> Fields:
    return {"name": f"token{row.number}", "scopes": ("read_api",), "revoked": False}


declare_record_type("shares", "GroupLink", lambda row: {"level": 30})
declare_optional_type("personal_access_tokens", "PersonalAccessToken", create_token_defaults)
declare_optional_type(
    "access_tokens", "ResourceAccessToken", add_id_offset(RESOURCE_TOKEN_ID_OFFSET, create_token_defaults)
)
declare_optional_type("deploy_tokens", "DeployToken", create_token_defaults)
declare_optional_type("deploy_keys", "DeployKey", lambda row: {"title": f"key{row.number}", "canPush": False})
declare_optional_type(
    "approval_rules", "ApprovalProjectRule", lambda row: {"name": f"rule{row.number}", "approvalsRequired": 1}
)
USER_FIELDS.update(dict.fromkeys(("personal_access_tokens", "access_tokens"), "user"))


@register_resolver("Group.sharedGroups", "Group.sharedProjects")
def resolve_shared_areas(request: FakeRequest, group: Row, field: PlannedField) -> list[Row]:
    area_type = field.name.removeprefix("shared").removesuffix("s")
    areas = dict.fromkeys(share.area for share in request.world.get_rows("shares"))
    return [a for a in areas if a.type == area_type and any(share["group"] is group for share in list_shares(a))]


def serialize_access_token(token: Row) -> Fields:
    fields = {
        "id": token.number,
        "name": token["name"],
        "description": token["description"],
        "scopes": list(token["scopes"]),
        "user_id": token["user"].number,
        "active": not token["revoked"],
        "revoked": token["revoked"],
        "created_at": token["createdAt"],
        "last_used_at": token["lastUsedAt"],
        "expires_at": token["expiresAt"] and token["expiresAt"][:10],
    }
    return fields | ({"access_level": token["level"] or 40} if token.owner else {})


def serialize_deploy_token(token: Row) -> Fields:
    fields = {"id": token.number, "name": token["name"], "scopes": list(token["scopes"]), "revoked": token["revoked"]}
    return fields | {"username": f"gitlab+deploy-token-{token.number}", "expires_at": token["expiresAt"]}


def serialize_deploy_key(key: Row) -> Fields:
    return {
        "id": key.number,
        "title": key["title"],
        "fingerprint_sha256": f"SHA256:{key.number:043}",
        "can_push": key["canPush"],
        "created_at": key["createdAt"],
        "last_used_at": key["lastUsedAt"],
        "expires_at": key["expiresAt"],
    }


def serialize_approval_rule(rule: Row) -> Fields:
    return {
        "id": rule.number,
        "name": rule["name"],
        "rule_type": "regular",
        "approvals_required": rule["approvalsRequired"],
        "users": [serialize_user(user) for user in rule["users"] or ()],
        "groups": [serialize_area(group) | {"runners_token": SECRET} for group in rule["groups"] or ()],
        "protected_branches": [],
    }


def serialize_approval_settings(project: Row) -> Fields:
    return {"merge_requests_author_approval": bool(project["allowsAuthorApproval"]), "reset_approvals_on_push": True}


SERIALIZERS: dict[str, Callable[[Row], Fields]] = {
    "personal_access_tokens": serialize_access_token,
    "access_tokens": serialize_access_token,
    "deploy_tokens": serialize_deploy_token,
    "deploy_keys": serialize_deploy_key,
    "approval_rules": serialize_approval_rule,
}


def _serialize_with_secret(row: Row) -> Fields:
    """Serialize `row` with its token, to test that none is stored. GitLab returns the token only on creation."""
    return SERIALIZERS[row.kind.name](row) | {"token": SECRET, "key": SECRET}


def list_area_credentials(resource: str, request: FakeRequest, area: Row) -> FakeResponse:
    require_user(request)
    if resource == "access_tokens" and not request.viewer.can_read_field(area, resource):
        raise HttpError(401, message="401 Unauthorized")  # lib/api/resource_access_tokens.rb
    require_permission(request, area, resource)
    return paginate_rows(request, area.get_list(resource), _serialize_with_secret, "asc")


for resource in ("access_tokens", "deploy_tokens", "deploy_keys", "approval_rules"):
    handler = partial(list_area_credentials, resource)
    register_route(f"/projects/{{project}}/{resource}", ee=resource == "approval_rules")(handler)
    if resource.endswith("tokens"):
        register_route(f"/groups/{{group}}/{resource}")(handler)


@register_route("/personal_access_tokens")
def list_personal_access_tokens(request: FakeRequest) -> FakeResponse:
    """List all tokens for an administrator. Any other user gets only their own tokens, without an error."""
    user, tokens = require_user(request), request.world.get_rows("personal_access_tokens")
    rows = [token for token in tokens if request.viewer.role == "admin" or token["user"] is user]
    return paginate_rows(request, rows, _serialize_with_secret, "asc")


@register_route("/projects/{project}/approvals", ee=True)
def get_approval_settings(request: FakeRequest, project: Row) -> Fields:
    require_user(request)
    require_permission(request, project, "approval_rules")
    return serialize_approval_settings(project)
