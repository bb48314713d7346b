"""The resources that an access review needs: shares, tokens, keys and settings.

A REST row is reduced to the fields that are listed here, so that a secret in it, such as `runners_token`, is never
stored, even if a later GitLab adds one.
"""

from collections.abc import Callable
from functools import partial

from copima.gitlab.resources.types import Connection, Resource, RestEndpoint, select_fields
from copima.records import Record

SHARE_FIELDS = "group_id group_name group_full_path group_access_level expires_at"
TOKEN_FIELDS = "id name description scopes user_id active revoked created_at last_used_at expires_at"
DEPLOY_KEY_FIELDS = "id title fingerprint_sha256 can_push created_at last_used_at expires_at"
DEPLOY_TOKEN_FIELDS = "id name deploy_username scopes revoked expires_at"
APPROVAL_RULE_FIELDS = (
    "id name rule_type report_type approvals_required applies_to_all_protected_branches contains_hidden_groups"
)
# By list in an approval rule: the fields to keep of its items.
APPROVAL_RULE_LISTS = {"users": "id username", "groups": "id full_path", "protected_branches": "name"}
APPROVAL_SETTING_FIELDS = (
    "merge_requests_author_approval merge_requests_disable_committers_approval reset_approvals_on_push "
    "disable_overriding_approvers_per_merge_request require_password_to_approve"
)
MERGE_SETTINGS = select_fields(
    "Project",
    "id onlyAllowMergeIfPipelineSucceeds allowMergeOnSkippedPipeline onlyAllowMergeIfAllDiscussionsAreResolved "
    "onlyAllowMergeIfAllStatusChecksPassed mergeRequestsFfOnlyEnabled removeSourceBranchAfterMerge",
)
GROUP_SETTINGS = select_fields(
    "Group",
    "id requireTwoFactorAuthentication twoFactorGracePeriod projectCreationLevel subgroupCreationLevel "
    "requestAccessEnabled",
)

# The areas that have invited a group. GraphQL has neither the role cap nor the expiry of a share.
SHARED_GROUPS = Connection("Group", "sharedGroups", select_fields("Group", "id"), {"sort": "ID_ASC"}, is_on_demand=True)
SHARED_PROJECTS = Connection("Group", "sharedProjects", select_fields("Project", "id"), is_on_demand=True)
# Each row has `shared_with_groups`. A row of the list of groups does not (lib/api/entities/group_detail.rb).
_BY_ID = {"order_by": "id", "sort": "asc"}
PROJECT_LISTS = (
    RestEndpoint("Query", "projects", {"pagination": "keyset"} | _BY_ID, fallback_params=_BY_ID, is_on_demand=True),
    RestEndpoint(
        "Group", "projects", {"include_subgroups": "true", "with_shared": "false"} | _BY_ID, is_on_demand=True
    ),
)


def keep_fields(fields: str, row: Record) -> Record:
    return {name: row[name] for name in fields.split() if name in row}


def normalize_deploy_token(token: Record) -> Record:
    """Rename the field `username` of `token`. Elsewhere in a mirror, an object with that field is a user."""
    return keep_fields(DEPLOY_TOKEN_FIELDS, token | {"deploy_username": token.get("username")})


def normalize_approval_rule(rule: Record) -> Record:
    lists = {
        name: [keep_fields(fields, item) for item in rule.get(name) or () if isinstance(item, dict)]
        for name, fields in APPROVAL_RULE_LISTS.items()
    }
    return keep_fields(APPROVAL_RULE_FIELDS, rule) | lists


def extract_private_fields(user: Record) -> Record:
    """Return the fields of an administrator's row for a user (lib/api/entities/user_public.rb).

    `last_sign_in_at` is the sign-in before the latest one. An identity's `extern_uid` is a login name, and is omitted.
    """
    identities = user.get("identities")
    return {
        "email": user["email"],
        "confirmed": bool(user.get("confirmed_at")),
        "confirmedAt": user.get("confirmed_at"),
        "lastActivityOn": user.get("last_activity_on"),
        "lastSignInAt": user.get("current_sign_in_at") or user.get("last_sign_in_at"),
        "isAdmin": user.get("is_admin"),
        "external": user.get("external"),
        "twoFactorEnabled": user.get("two_factor_enabled"),
        "identityProviders": identities and sorted({each["provider"] for each in identities if each.get("provider")}),
    }


def _declare_rest_list(
    name: str,
    fields: str,
    *endpoints: RestEndpoint,
    role: str,
    normalize: Callable[[Record], Record] | None = None,
    cost: str = "",
) -> Resource:
    return Resource(
        name,
        "resources",
        endpoints,
        normalize=normalize or partial(keep_fields, fields),
        fields=fields,
        is_enterprise=all(endpoint.is_enterprise for endpoint in endpoints),
        requires_token=True,
        is_optional=True,
        role=role,
        cost=cost,
    )


SHARES = Resource(
    "shares",
    "resources",
    (
        RestEndpoint("Group", "", {"with_projects": "false"}, is_single=True, is_on_demand=True),
        RestEndpoint("Project", "", is_single=True, is_on_demand=True),
    ),
    key="group_id",
    normalize=partial(keep_fields, SHARE_FIELDS),
    fields=SHARE_FIELDS,
    # Without a token, a project's row lacks them (lib/api/entities/basic_project_details.rb).
    requires_token=True,
    cost="batched, and 1 for each shared group; 1 for each group if the scope has names",
)
# `steps/access_review` fetches these. A connection without a field selects the fields of the area itself.
SETTINGS_RESOURCES = tuple(
    Resource(
        name,
        "resources",
        (Connection(selection.type, "", selection, is_single=True, is_on_demand=True),),
        is_optional=True,
    )
    for name, selection in (("merge_settings", MERGE_SETTINGS), ("group_settings", GROUP_SETTINGS))
)
ACCESS_RESOURCES = (
    # An administrator gets those of all users and bots, and anyone else only their own
    # (lib/api/personal_access_tokens.rb). GraphQL lists them only under each user, as an experiment.
    _declare_rest_list(
        "personal_access_tokens",
        TOKEN_FIELDS,
        RestEndpoint("Query", "personal_access_tokens"),
        role="Administrator",
        cost="1 for each 100 records",
    ),
    # A denial is HTTP 401 (lib/api/resource_access_tokens.rb).
    _declare_rest_list(
        "access_tokens",
        f"{TOKEN_FIELDS} access_level",
        RestEndpoint("Group", "access_tokens"),
        RestEndpoint("Project", "access_tokens"),
        role="Maintainer (Owner for a group)",
    ),
    # `Project.availableDeployKeys` has only the keys that can push.
    _declare_rest_list("deploy_keys", DEPLOY_KEY_FIELDS, RestEndpoint("Project", "deploy_keys"), role="Maintainer"),
    _declare_rest_list(
        "deploy_tokens",
        DEPLOY_TOKEN_FIELDS,
        RestEndpoint("Group", "deploy_tokens"),
        RestEndpoint("Project", "deploy_tokens"),
        normalize=normalize_deploy_token,
        role="Maintainer",
    ),
    # GraphQL has them only inside branch rules, where they cannot be paginated and lack their users and groups.
    _declare_rest_list(
        "approval_rules",
        f"{APPROVAL_RULE_FIELDS} {' '.join(APPROVAL_RULE_LISTS)}",
        RestEndpoint("Project", "approval_rules", is_enterprise=True),
        normalize=normalize_approval_rule,
        role="Maintainer",
    ),
    # The response has no id, so `steps/access_review` adds the project's.
    _declare_rest_list(
        "approval_settings",
        f"id {APPROVAL_SETTING_FIELDS}",
        RestEndpoint("Project", "approvals", is_single=True, is_enterprise=True, is_on_demand=True),
        role="Maintainer",
    ),
    *SETTINGS_RESOURCES,
)
