"""The resources that are fetched by default, and the GitLab lists that they come from."""

from copima.gitlab.resources import access, selections
from copima.gitlab.resources.normalization import normalize_epic, normalize_issue, normalize_job
from copima.gitlab.resources.optional import AUDIT_FIELDS
from copima.gitlab.resources.types import Connection, Resource, RestEndpoint

OLDEST_FIRST = {"sort": "CREATED_ASC"}  # rows that are created during the crawl are then at the end
BY_ID = {"sort": '"id_asc"'}
DIRECT = {"relations": "[DIRECT]"}
KEYSET = {"pagination": "keyset"}


def _declare_labels(owner: str, **args: str) -> Connection:
    # A project's list includes its group's labels. `archived` defaults to false, and only null returns both kinds;
    # `true` returns every label while the feature flag labels_archive is off (app/finders/labels_finder.rb).
    args |= {"archived": "null"}
    return Connection(
        owner,
        "labels",
        selections.LABEL,
        args,
        first_page_size=60,
        id_marker=f"/{owner}Label/",
        has_unstable_order=True,
    )


def _declare_pipelines(variant: str = "", **args: str) -> Connection:
    return Connection(
        "Project",
        "pipelines",
        selections.PIPELINE,
        args,
        variant,
        "jobsEnabled",
        access_check_path="pipelines",
        is_counted=True,
        window_filter="updated",
        is_incremental=True,
    )


DEFAULT_RESOURCES = (
    Resource(
        "groups",
        "areas",
        (
            Connection("Query", "groups", selections.GROUP, BY_ID, has_unstable_order=True),  # by name before 17.5
            Connection("Query", "group", selections.GROUP, is_single=True, is_on_demand=True),
            Connection("Group", "descendantGroups", selections.GROUP, has_unstable_order=True, is_on_demand=True),
            RestEndpoint(
                "Query", "groups", {"all_available": "true", "order_by": "id", "sort": "asc"}, is_on_demand=True
            ),
            access.SHARED_GROUPS,
        ),
    ),
    Resource(
        "projects",
        "areas",
        (
            Connection("Query", "projects", selections.PROJECT, BY_ID | {"archived": "INCLUDE"}),
            Connection("Group", "projects", selections.PROJECT, {"includeSubgroups": "true"}, is_on_demand=True),
            access.SHARED_PROJECTS,
            *access.PROJECT_LISTS,
        ),
    ),
    Resource(
        "users",
        "users",
        (
            Connection("Query", "users", selections.USER, OLDEST_FIRST),
            Connection("Query", "user", selections.USER, is_single=True, is_on_demand=True),
            RestEndpoint(
                "Query", "users", KEYSET | {"order_by": "id", "sort": "asc"}, fallback_params={}, is_on_demand=True
            ),
        ),
    ),
    Resource(
        "members",
        "resources",
        (
            Connection("Group", "groupMembers", selections.GROUP_MEMBER, DIRECT, first_page_size=50),
            # app/policies/project_member_policy.rb
            Connection(
                "Project", "projectMembers", selections.PROJECT_MEMBER, DIRECT, first_page_size=30, requires_token=True
            ),
        ),
    ),
    access.SHARES,
    Resource("labels", "resources", (_declare_labels("Group", onlyGroupLabels="true"), _declare_labels("Project"))),
    Resource(
        "milestones",
        "resources",
        tuple(
            Connection(owner, "milestones", selections.MILESTONE, OLDEST_FIRST, first_page_size=20)
            for owner in ("Group", "Project")
        ),
    ),
    Resource(
        "issues",
        "resources",
        (
            Connection(
                "Project",
                "issues",
                selections.ISSUE,
                OLDEST_FIRST,
                feature_enabled_field="issuesEnabled",
                access_check_path="issues",
                is_counted=True,
                window_filter="created",
                is_incremental=True,
            ),
            Connection(
                "Project",
                "workItems",
                selections.ISSUE_WORK_ITEM,
                OLDEST_FIRST,
                feature_enabled_field="issuesEnabled",
                access_check_path="issues",
                is_counted=True,
                window_filter="created",
                is_incremental=True,
                is_on_demand=True,
                replaces_field="issues",
            ),
        ),
        normalize=normalize_issue,
        denormalized_resources=("labels", "milestones"),
    ),
    Resource(
        "merge_requests",
        "resources",
        (
            Connection(
                "Project",
                "mergeRequests",
                selections.MERGE_REQUEST,
                OLDEST_FIRST,
                feature_enabled_field="mergeRequestsEnabled",
                # For a Guest of a private project the feature is enabled, and the list is empty with a count of 0.
                permission="readMergeRequest",
                access_check_path="merge_requests",
                is_counted=True,
                window_filter="created",
                is_incremental=True,
                volatile_fields=("diffHeadSha", "diffRefs", "headPipeline"),
            ),
        ),
        role="Reporter",
        denormalized_resources=("labels", "milestones"),
    ),
    Resource(
        "epics",
        "resources",
        (
            Connection(
                "Group",
                "epics",
                selections.EPIC,
                {"includeDescendantGroups": "false"},
                feature_enabled_field="epicsEnabled",
                accepts_since=True,
                is_counted=True,
            ),
            Connection(
                "Group",
                "workItems",
                selections.EPIC_WORK_ITEM,
                OLDEST_FIRST | {"types": "[EPIC]"},
                "types",
                "epicsEnabled",
                is_counted=True,
                is_on_demand=True,
                replaces_field="epics",
            ),
        ),
        # An epic and its work item have different ids and the same iid.
        alternate_key="iid",
        normalize=normalize_epic,
        is_enterprise=True,
    ),
    # `MergeRequest.notes` includes the comments on its commits, and a commit can belong to several merge requests
    # (app/models/merge_request.rb, `related_notes`).
    Resource("notes", "resources", shared_parent_resource="merge_requests"),
    Resource(
        "boards",
        "resources",
        (
            Connection("Group", "boards", selections.BOARD, first_page_size=10),
            # A board is unreadable without the issues feature (app/policies/project_policy.rb).
            Connection(
                "Project", "boards", selections.BOARD, feature_enabled_field="issuesEnabled", first_page_size=10
            ),
        ),
    ),
    # Child pipelines are listed only with the argument `source` (app/finders/ci/pipelines_finder.rb).
    Resource(
        "pipelines",
        "resources",
        (_declare_pipelines(), _declare_pipelines("source", source='"parent_pipeline"')),
        role="Reporter",
    ),
    Resource("jobs", "resources", normalize=normalize_job, role="Reporter"),
    Resource(
        "releases",
        "resources",
        (
            # Empty if the account may not read them (app/finders/releases_finder.rb).
            Connection(
                "Project",
                "releases",
                selections.RELEASE,
                OLDEST_FIRST,
                may_be_members_only=True,
                access_check_path="releases",
                first_page_size=20,
            ),
        ),
    ),
    Resource(
        "snippets",
        "resources",
        (
            Connection(
                "Project", "snippets", selections.SNIPPET, feature_enabled_field="snippetsEnabled", first_page_size=10
            ),
        ),
    ),
    Resource(
        "container_repositories",
        "resources",
        (
            Connection(
                "Project",
                "containerRepositories",
                selections.CONTAINER_REPOSITORY,
                feature_enabled_field="containerRegistryEnabled",
                # The field signs a token with the registry's key (lib/json_web_token/rsa_token.rb).
                required_services={"location": "the container registry"},
                first_page_size=10,
            ),
        ),
    ),
    Resource(
        "audit_events",
        "resources",
        (
            RestEndpoint(
                "Group",
                "audit_events",
                KEYSET | {"order_by": "id", "sort": "desc"},
                since_param="created_after",
                fallback_params={},
                complete_from_level=50,
            ),
        ),
        fields=AUDIT_FIELDS,
        is_append_only=True,
        role="Owner",
        is_enterprise=True,
        requires_token=True,
    ),
    Resource(
        "branches",
        "repository",
        # Each page is cached for 30 s, by its parameters (lib/api/branches.rb).
        (
            RestEndpoint(
                "Project", "repository/branches", KEYSET, refetch_params={"per_page": "99"}, fallback_params={}
            ),
        ),
        key="name",
        is_ref_list=True,
        fields="name commit merged protected default web_url",
        role="Reporter",
    ),
    Resource(
        "tags",
        "repository",
        (RestEndpoint("Project", "repository/tags", KEYSET | {"order_by": "name", "sort": "asc"}, fallback_params={}),),
        key="name",
        is_ref_list=True,
        fields="name message target commit release protected created_at",
        role="Reporter",
    ),
    Resource(
        "commits",
        "repository",
        (RestEndpoint("Project", "repository/commits", {"with_stats": "true", "trailers": "true"}, is_on_demand=True),),
        fields="id short_id parent_ids title message author_name author_email authored_date committer_name "
        "committer_email committed_date trailers stats web_url",
        role="Reporter",
    ),
    Resource(
        "tree",
        "repository",
        (
            # Each keyset page makes Gitaly read the whole tree again, so it is not paginated
            # (lib/api/repositories.rb).
            RestEndpoint(
                "Project",
                "repository/tree",
                {"recursive": "true", "pagination": "none"},
                fallback_params={"recursive": "true"} | KEYSET,
                is_on_demand=True,
            ),
        ),
        key="path",
        fields="id name type path mode size",
        role="Reporter",
        cost="1 for each project",
    ),
)
