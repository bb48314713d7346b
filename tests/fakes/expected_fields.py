"""The fields that a mirror stores for each GraphQL resource, read directly from the fake GitLab's rows.

The selections repeat `copima.gitlab` on purpose: a field that the crawler stops storing makes the tests fail.
"""

from functools import cache

import graphql

from copima.demo.graphql_api import NON_NULL_DEFAULTS
from copima.demo.rows import Row

USER = "{id username}"
TITLE = "{id title}"
REACTIONS = f"awardEmoji{{name user{USER}}}"
TIMESTAMPS = "createdAt updatedAt"
THREAD = f"id iid title description state {TIMESTAMPS} closedAt webUrl author{USER} labels{TITLE} {REACTIONS}"
NOTE = (
    f"id body system internal {TIMESTAMPS} resolvable resolved resolvedAt author{USER} resolvedBy{USER} "
    f"discussion{{id}} systemNoteMetadata{{action}} {REACTIONS}"
)
NOTE_POSITION = "position{positionType filePath oldPath newPath oldLine newLine diffRefs{baseSha headSha startSha}}"
AREA = f"id name path fullPath visibility description {TIMESTAMPS} webUrl markedForDeletion markedForDeletionOn"
SNIPPET = f"id title description visibilityLevel fileName {TIMESTAMPS} webUrl author{USER}"
DURATIONS = "startedAt finishedAt duration queuedDuration coverage"

SELECTIONS = {
    "groups": f"{AREA} fullName shareWithGroupLock parent{{id fullPath}}",
    "projects": f"{AREA} lastActivityAt archived httpUrlToRepo topics starCount forksCount issuesEnabled "
    "mergeRequestsEnabled jobsEnabled snippetsEnabled wikiEnabled publicJobs namespace{id fullPath} "
    "group{id fullPath} forkedFrom{id fullPath group{id}} repository{empty exists rootRef} languages{name share} "
    "statistics{commitCount repositorySize} issuesAccessLevel{stringValue} mergeRequestsAccessLevel{stringValue}",
    "users": "id username name publicEmail state webUrl avatarUrl bio location organization jobTitle createdAt bot "
    "human",
    "members": f"id {TIMESTAMPS} expiresAt user{USER} accessLevel{{integerValue stringValue}} createdBy{USER} "
    "group{id fullPath}",
    "merge_settings": "id onlyAllowMergeIfPipelineSucceeds allowMergeOnSkippedPipeline mergeRequestsFfOnlyEnabled "
    "onlyAllowMergeIfAllDiscussionsAreResolved onlyAllowMergeIfAllStatusChecksPassed removeSourceBranchAfterMerge",
    "group_settings": "id requireTwoFactorAuthentication twoFactorGracePeriod projectCreationLevel "
    "subgroupCreationLevel requestAccessEnabled",
    "labels": f"id title description color textColor archived {TIMESTAMPS}",
    "milestones": f"id iid title description state dueDate startDate {TIMESTAMPS}",
    "issues": f"{THREAD} type confidential dueDate weight timeEstimate totalTimeSpent milestone{TITLE} epic{{id}} "
    f"assignees{USER} severity movedTo{{id}}",
    "merge_requests": f"{THREAD} mergedAt draft sourceBranch targetBranch sourceProjectId diffHeadSha mergeCommitSha "
    f"timeEstimate totalTimeSpent mergeUser{USER} milestone{TITLE} headPipeline{{id status}} "
    f"diffRefs{{baseSha startSha}} assignees{USER} reviewers{USER} approvedBy{USER}",
    "epics": f"{THREAD} confidential startDate dueDate parent{{id iid}} children{{id iid}}",
    "notes": NOTE,
    "boards": f"id name {TIMESTAMPS} lists{{id title position listType label{TITLE}}}",
    "pipelines": f"id iid status ref sha source {TIMESTAMPS} {DURATIONS} user{USER} upstream{{id}} mergeRequest{{id}}",
    "jobs": f"id name status kind retried allowFailure createdAt {DURATIONS} stage{{id name}} pipeline{{id}} "
    "failureMessage",
    "releases": f"id name tagName tagPath description releasedAt createdAt author{USER} milestones{TITLE}",
    "snippets": SNIPPET,
    "container_repositories": f"id name path location {TIMESTAMPS}",
    "personal_snippets": SNIPPET,
    "snippet_notes": NOTE,
    "timelogs": f"id timeSpent spentAt summary user{USER} issue{{id iid}} mergeRequest{{id iid}}",
    "iterations": f"id iid sequence title description state startDate dueDate {TIMESTAMPS} webUrl "
    f"iterationCadence{TITLE}",
    "packages": f"id name version packageType status {TIMESTAMPS}",
    "ci_variables": "id key description variableType environmentScope protected masked hidden raw",
    "vulnerabilities": "id title description state severity reportType detectedAt updatedAt confirmedAt resolvedAt "
    "dismissedAt dismissalReason resolvedOnDefaultBranch webUrl primaryIdentifier{name externalType externalId url} "
    "scanner{name vendor}",
    "merge_request_commits": f"sha title message authorName authorEmail authoredDate committedDate author{USER}",
    "closing_merge_requests": "id fromMrDescription mergeRequest{id}",
}


@cache
def parse_selection(selection):
    return graphql.parse(f"{{{selection}}}").definitions[0].selection_set


class FieldSelector:
    """Selects the fields that `schema` has, with the values that `viewer` may read."""

    def __init__(self, schema, viewer):
        self._schema, self._viewer = schema, viewer

    def select_row(self, row):
        selection = SELECTIONS[row.kind.name]
        if row.kind.name == "notes" and row.owner.kind.name == "merge_requests":
            selection += f" {NOTE_POSITION}"
        return self.select_fields(row, row.type, selection)

    def select_fields(self, source, type_name, selection):
        return self._select_object(source, self._schema.type_map[type_name], parse_selection(selection))

    def _select_object(self, source, object_type, selection_set):
        record = {}
        for node in selection_set.selections:
            if field := self._find_field(object_type, node.name.value):
                record[node.name.value] = self._select_value(source, node, field)
        return record

    def _find_field(self, object_type, name):
        if (object_type.name, name) == ("Issue", "awardEmoji"):  # only an issue's work item has its reactions
            object_type = self._schema.type_map.get("WorkItemWidgetAwardEmoji")
        return object_type and object_type.fields.get(name)

    def _select_value(self, source, node, field):
        value, field_type = self._get_value(source, node.name.value), graphql.get_named_type(field.type)
        if field_type.name.endswith("Connection"):
            item_type = graphql.get_named_type(field_type.fields["nodes"].type)
            rows = filter(self._is_visible, value or ())
            return [self._select_object(row, item_type, node.selection_set) for row in rows]
        if value is None or not self._is_visible(value):
            return NON_NULL_DEFAULTS.get(str(field.type))
        if node.selection_set and isinstance(value, list):
            return [self._select_object(item, field_type, node.selection_set) for item in value]
        return self._select_object(value, field_type, node.selection_set) if node.selection_set else value

    def _is_visible(self, value):
        return not isinstance(value, Row) or (self._viewer.can_see_row(value) and not value.hidden)

    def _get_value(self, source, name):
        if not isinstance(source, Row):
            return source.get(name)
        if not self._viewer.can_read_field(source, name):
            return None
        return self._get_namespace(source.owner) if name == "namespace" else source[name]

    def _get_namespace(self, owner):
        if owner is None or owner.is_area:
            return owner
        if owner is self._viewer.user or self._viewer.role == "admin":
            return {"id": f"gid://gitlab/Namespaces::UserNamespace/{owner.number}", "fullPath": owner["username"]}
        return None
