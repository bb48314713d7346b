"""The resources that are fetched only if --with names them."""

from functools import partial

from copima.gitlab.resources import selections
from copima.gitlab.resources.access import ACCESS_RESOURCES
from copima.gitlab.resources.downloads import DOWNLOAD_RESOURCES
from copima.gitlab.resources.normalization import normalize_deployment
from copima.gitlab.resources.repository import REPOSITORY_RESOURCES
from copima.gitlab.resources.types import (
    Connection,
    ParentResource,
    Resource,
    RestEndpoint,
    ScopeReference,
)
from copima.records import Record

declare_optional = partial(Resource, is_optional=True)
KEYSET = {"pagination": "keyset", "order_by": "id", "sort": "desc"}
AUDIT_FIELDS = "id author_id entity_id entity_type event_name details created_at"
FEATURE_FIELDS = (
    "id issues_access_level merge_requests_access_level repository_access_level builds_access_level "
    "wiki_access_level snippets_access_level releases_access_level"
)


def _declare_thread_events(kind: str, fields: str) -> Resource:
    endpoints = tuple(
        RestEndpoint("Project", f"{threads}/{{iid}}/resource_{kind}_events", parent=ParentResource((threads,)))
        for threads in ("issues", "merge_requests")
    )
    fields = f"id user created_at resource_type resource_id {fields}"
    return declare_optional(f"{kind}_events", "resources", endpoints, fields=fields, requires_token=True)


def _get_audit_event_reference(event: Record) -> ScopeReference:
    if event.get("entity_type") in ("Group", "Project"):
        return ScopeReference(area_id=f"gid://gitlab/{event['entity_type']}/{event.get('entity_id')}")
    path = (event.get("details") or {}).get("entity_path") if event.get("entity_type") == "User" else ""
    return ScopeReference(namespace=path or "")


def _get_snippet_reference(snippet: Record) -> ScopeReference:
    return ScopeReference(namespace=(snippet.get("author") or {}).get("username") or "")


def _select_feature_fields(project: Record) -> Record:
    """Keep only FEATURE_FIELDS. A Maintainer also gets secrets like `runners_token` (lib/api/entities/project.rb)."""
    return {name: project[name] for name in FEATURE_FIELDS.split() if name in project}


def _declare_packages(variant: str = "", **args: str) -> Connection:
    args |= {"sort": "CREATED_ASC", "includeVersionless": "true"}
    return Connection(
        "Project",
        "packages",
        selections.PACKAGE,
        args,
        variant,
        access_check_path="" if variant else "packages",
        is_counted=True,
    )


OPTIONAL_RESOURCES = (
    *REPOSITORY_RESOURCES,
    declare_optional("merge_request_commits", "resources", key="sha", is_key_per_parent=True, role="Reporter"),
    declare_optional("merge_request_files", "resources", key="path", is_key_per_parent=True, role="Reporter"),
    _declare_thread_events("label", "label action"),
    _declare_thread_events("state", "state source_commit"),
    _declare_thread_events("milestone", "milestone action"),
    declare_optional("issue_links", "resources", key="linkId", is_key_per_parent=True),
    declare_optional("issue_children", "resources", is_key_per_parent=True),
    declare_optional("closing_merge_requests", "resources", role="Reporter"),
    declare_optional(
        "timelogs",
        "resources",
        (
            # The default order is by the day worked, which is editable. A timelog is hidden with its parent.
            Connection(
                "Project",
                "timelogs",
                selections.TIMELOG,
                {"sort": "CREATED_ASC"},
                feature_enabled_field="issuesEnabled",
                permission="readMergeRequest",
                first_page_size=50,
                has_unstable_order=True,
            ),
        ),
    ),
    declare_optional(
        "iterations",
        "resources",
        # The list includes the ancestors' rows by default, and is paginated by offset in every order.
        (
            Connection(
                "Group", "iterations", selections.ITERATION, {"includeAncestors": "false"}, has_unstable_order=True
            ),
        ),
        is_enterprise=True,
    ),
    declare_optional(
        "wikis",
        "resources",
        (
            RestEndpoint("Group", "wikis", {"with_content": "true"}, is_single=True, is_enterprise=True),
            RestEndpoint("Project", "wikis", {"with_content": "true"}, is_single=True),
        ),
        key="slug",
        fields="slug title format content encoding",
    ),
    declare_optional(
        "personal_snippets",
        "resources",
        (Connection("Query", "snippets", selections.SNIPPET, {"type": "personal"}, user_argument="authorId"),),
        get_scope_reference=_get_snippet_reference,
        role="Any user",
    ),
    declare_optional("snippet_files", "resources", key="path", is_key_per_parent=True, is_raw=True),
    declare_optional("snippet_notes", "resources"),
    *DOWNLOAD_RESOURCES,
    # GraphQL returns environments for one project per request, and deployments for one environment.
    # With no `states`, stopped environments are listed too.
    declare_optional(
        "environments",
        "resources",
        (RestEndpoint("Project", "environments"),),
        fields="id name slug state tier external_url created_at updated_at",
        requires_token=True,
        role="Reporter",
    ),
    declare_optional(
        "deployments",
        "resources",
        (RestEndpoint("Project", "deployments", {"order_by": "id", "sort": "asc"}),),
        fields="id iid ref sha status user environment deployable created_at updated_at",
        normalize=normalize_deployment,
        requires_token=True,
        role="Reporter",
    ),
    declare_optional(
        "packages",
        "resources",
        # Terraform modules and hidden packages are listed only with these arguments. The two transient
        # statuses, processing and pending destruction, are omitted.
        (
            _declare_packages(),
            _declare_packages("packageType", packageType="TERRAFORM_MODULE"),
            _declare_packages("status", status="HIDDEN"),
        ),
        cost="batched, and 1 for each project that has none",
        role="Reporter",
    ),
    # GraphQL, because REST would send the values.
    declare_optional(
        "ci_variables",
        "resources",
        (
            Connection("Group", "ciVariables", selections.GROUP_VARIABLE, first_page_size=30),
            Connection("Project", "ciVariables", selections.PROJECT_VARIABLE, first_page_size=30),
        ),
        requires_token=True,
        role="Maintainer (Owner for a group)",
    ),
    declare_optional(
        "project_audit_events",
        "resources",
        (
            RestEndpoint(
                "Project",
                "audit_events",
                KEYSET,
                since_param="created_after",
                fallback_params={},
                complete_from_level=40,
            ),
        ),
        fields=AUDIT_FIELDS,
        is_append_only=True,
        is_enterprise=True,
        requires_token=True,
        role="Maintainer",
    ),
    # Repeats the events of groups and projects. Not offered on gitlab.com.
    declare_optional(
        "instance_audit_events",
        "resources",
        (
            RestEndpoint(
                "Query", "audit_events", KEYSET, since_param="created_after", fallback_params={}, window_days=30
            ),
        ),
        fields=AUDIT_FIELDS,
        is_append_only=True,
        is_enterprise=True,
        requires_token=True,
        get_scope_reference=_get_audit_event_reference,
        role="Administrator",
        cost="1 for each 30 days or 100 records",
    ),
    declare_optional(
        "events",
        "resources",
        (RestEndpoint("Project", "events", {"sort": "asc"}, since_param="after"),),
        fields="id action_name target_id target_iid target_type target_title author_id author_username push_data "
        "created_at",
        is_append_only=True,  # GitLab prunes them after three years (app/workers/prune_old_events_worker.rb)
    ),
    declare_optional(
        "protected_branches",
        "resources",
        (RestEndpoint("Project", "protected_branches"),),
        key="name",
        fields="id name push_access_levels merge_access_levels allow_force_push code_owner_approval_required",
        requires_token=True,
        role="Maintainer",
    ),
    *ACCESS_RESOURCES,
    # Which features are restricted to members. GraphQL has this only for issues and merge requests.
    declare_optional(
        "project_features",
        "resources",
        (RestEndpoint("Project", "", is_single=True),),
        fields=FEATURE_FIELDS,
        normalize=_select_feature_fields,
        requires_token=True,
        cost="1 for each project",
    ),
    declare_optional(
        "vulnerabilities",
        "resources",
        # The default order is by severity, which is editable. Without Ultimate the list is empty, with no error.
        (
            Connection(
                "Project",
                "vulnerabilities",
                selections.VULNERABILITY,
                {"sort": "detected_asc"},
                access_check_path="vulnerabilities",
                first_page_size=30,
            ),
        ),
        cost="batched, and 1 for each project that has none",
        is_enterprise=True,
        requires_token=True,
        role="Developer",
    ),
)
