"""The fields of each type of record. A field that a server lacks is omitted once the server has rejected it.

Every field adds to a query's complexity, and a page of 100 doubles that. The page sizes of the nested lists are chosen
so that a page of threads fits in one query together with their notes.
"""

from copima.gitlab.resources.types import SCALAR, WORK_ITEM_LOCATOR, Locator, Nested, Widget, select_fields

# These describe the account or a transient state, so they are used but not stored.
UNSTORED_FIELDS = ("maxAccessLevel", "importStatus", "workItemType")

USER_REF = select_fields("UserCore", "id username")
GROUP_REF = select_fields("Group", "id fullPath")
LABEL_REF = select_fields("Label", "id title")
MILESTONE_REF = select_fields("Milestone", "id title")
EPIC_REF = select_fields("Epic", "id iid")
_ROLE = select_fields("AccessLevel", "integerValue")
_FEATURE_ACCESS = select_fields("ProjectFeatureAccess", "stringValue")
REACTION = select_fields("AwardEmoji", "name", user=USER_REF)

GROUP = select_fields(
    "Group",
    "id name path fullName fullPath visibility description createdAt updatedAt webUrl "
    "markedForDeletion markedForDeletionOn shareWithGroupLock",
    parent=GROUP_REF,
    maxAccessLevel=_ROLE,
)
PROJECT = select_fields(
    "Project",
    "id name path fullPath visibility description createdAt updatedAt lastActivityAt archived webUrl httpUrlToRepo "
    "topics starCount forksCount issuesEnabled mergeRequestsEnabled jobsEnabled snippetsEnabled wikiEnabled publicJobs "
    "markedForDeletion markedForDeletionOn importStatus",
    maxAccessLevel=_ROLE,
    # Unlike `issuesEnabled`, these do not depend on the account. GraphQL has no level of any other stored feature.
    issuesAccessLevel=_FEATURE_ACCESS,
    mergeRequestsAccessLevel=_FEATURE_ACCESS,
    namespace=select_fields("Namespace", "id fullPath"),
    group=GROUP_REF,
    forkedFrom=select_fields("Project", "id fullPath", group=select_fields("Group", "id")),
    repository=select_fields("Repository", "empty exists rootRef"),
    languages=select_fields("RepositoryLanguage", "name share"),
    statistics=select_fields("ProjectStatistics", "commitCount repositorySize"),
)
USER = select_fields(
    "UserCore",
    "id username name publicEmail state webUrl avatarUrl bio location organization jobTitle createdAt bot human",
)

_MEMBER = "id createdAt updatedAt expiresAt"
_ACCESS = select_fields("AccessLevel", "integerValue stringValue")
# `user` is null for an invitation that is not accepted yet, and for a user whom the account may not read.
_MEMBER_PARTS = {"user": USER_REF, "accessLevel": _ACCESS, "createdBy": USER_REF}
# `group` holds the membership. With --inherited-members, it can be an ancestor or an invited group.
GROUP_MEMBER = select_fields("GroupMember", _MEMBER, **_MEMBER_PARTS, group=GROUP_REF)
PROJECT_MEMBER = select_fields("MemberInterface", _MEMBER, **_MEMBER_PARTS)
LABEL = select_fields("Label", "id title description color textColor archived createdAt updatedAt")
MILESTONE = select_fields("Milestone", "id iid title description state dueDate startDate createdAt updatedAt")

_NOTE = "id body system internal createdAt updatedAt resolvable resolved resolvedAt"
_NOTE_PARTS = {
    "author": USER_REF,
    "resolvedBy": USER_REF,
    "discussion": select_fields("Discussion", "id"),
    "systemNoteMetadata": select_fields("SystemNoteMetadata", "action"),
}
NOTE = select_fields("Note", _NOTE, Locator("note"), **_NOTE_PARTS, awardEmoji=Nested(REACTION))
_POSITION = select_fields(
    "DiffPosition",
    "positionType filePath oldPath newPath oldLine newLine",
    diffRefs=select_fields("DiffRefs", "baseSha headSha startSha"),
)
REVIEW_NOTE = select_fields(
    "Note", _NOTE, Locator("note"), **_NOTE_PARTS, awardEmoji=Nested(REACTION), position=_POSITION
)

WORK_ITEM_REF = select_fields("WorkItem", "id iid")
_REACTIONS_WIDGET = Widget("WorkItemWidgetAwardEmoji", "AWARD_EMOJI")
_LINK = select_fields(
    "LinkedWorkItemType", "linkId linkType linkCreatedAt", workItem=select_fields("WorkItem", "id iid webUrl")
)
# `author` is the user who has confirmed the commit's address, even if that address is not public.
_COMMIT = select_fields(
    "Commit", "sha title message authorName authorEmail authoredDate committedDate", author=USER_REF
)
_HIERARCHY = Widget("WorkItemWidgetHierarchy", "HIERARCHY")
_ISSUE_RELATIONS = {
    "linkedItems": Nested(_LINK, resource="issue_links", widget=Widget("WorkItemWidgetLinkedItems", "LINKED_ITEMS")),
    "children": Nested(WORK_ITEM_REF, page_size=30, resource="issue_children", widget=_HIERARCHY),
    "closingMergeRequests": Nested(
        select_fields(
            "WorkItemClosingMergeRequest", "id fromMrDescription", mergeRequest=select_fields("MergeRequest", "id")
        ),
        resource="closing_merge_requests",
        widget=Widget("WorkItemWidgetDevelopment", "DEVELOPMENT"),
    ),
}

_THREAD = "id iid title description state createdAt updatedAt closedAt webUrl "
ISSUE = select_fields(
    "Issue",
    _THREAD + "type confidential dueDate weight timeEstimate totalTimeSpent severity",
    Locator("issue"),
    author=USER_REF,
    milestone=MILESTONE_REF,
    epic=select_fields("Epic", "id"),
    movedTo=select_fields("Issue", "id"),
    assignees=Nested(USER_REF),
    labels=Nested(LABEL_REF, page_size=30),
    awardEmoji=Nested(REACTION, widget=_REACTIONS_WIDGET),
    **_ISSUE_RELATIONS,
    notes=Nested(NOTE, resource="notes"),
)
MERGE_REQUEST = select_fields(
    "MergeRequest",
    _THREAD + "mergedAt draft sourceBranch targetBranch sourceProjectId diffHeadSha mergeCommitSha "
    "timeEstimate totalTimeSpent",
    Locator("mergeRequest"),
    author=select_fields("MergeRequestAuthor", "id username"),
    mergeUser=USER_REF,
    milestone=MILESTONE_REF,
    headPipeline=select_fields("Pipeline", "id status"),
    diffRefs=select_fields("DiffRefs", "baseSha startSha"),
    assignees=Nested(select_fields("MergeRequestAssignee", "id username")),
    reviewers=Nested(select_fields("MergeRequestReviewer", "id username")),
    approvedBy=Nested(USER_REF),
    labels=Nested(LABEL_REF),
    awardEmoji=Nested(REACTION),
    notes=Nested(REVIEW_NOTE, page_size=40, resource="notes"),
    commits=Nested(_COMMIT, resource="merge_request_commits"),
    diffStats=Nested(
        select_fields("DiffStats", "path additions deletions"), resource="merge_request_files", is_paginated=False
    ),
)
EPIC = select_fields(
    "Epic",
    _THREAD + "confidential startDate dueDate",
    Locator("epic", "iid", is_under_area=True),
    author=USER_REF,
    parent=EPIC_REF,
    children=Nested(EPIC_REF, page_size=30),
    labels=Nested(LABEL_REF),
    awardEmoji=Nested(REACTION),
    notes=Nested(NOTE, page_size=60, resource="notes"),
)
_DATES = Nested(SCALAR, widget=Widget("WorkItemWidgetStartAndDueDate", "START_AND_DUE_DATE"), is_paginated=False)
EPIC_WORK_ITEM = select_fields(
    "WorkItem",
    _THREAD + "confidential",
    WORK_ITEM_LOCATOR,
    author=USER_REF,
    startDate=_DATES,
    dueDate=_DATES,
    parent=Nested(WORK_ITEM_REF, widget=_HIERARCHY, is_paginated=False),
    children=Nested(WORK_ITEM_REF, widget=_HIERARCHY),
    labels=Nested(LABEL_REF, widget=Widget("WorkItemWidgetLabels", "LABELS")),
    awardEmoji=Nested(REACTION, widget=_REACTIONS_WIDGET),
    notes=Nested(NOTE, page_size=60, resource="notes", widget=Widget("WorkItemWidgetNotes", "NOTES")),
)
_TIME_TRACKING = Nested(SCALAR, widget=Widget("WorkItemWidgetTimeTracking", "TIME_TRACKING"), is_paginated=False)
ISSUE_WORK_ITEM = select_fields(
    "WorkItem",
    _THREAD + "confidential",
    WORK_ITEM_LOCATOR,
    workItemType=select_fields("WorkItemType", "name"),
    author=USER_REF,
    dueDate=_DATES,
    weight=Nested(SCALAR, widget=Widget("WorkItemWidgetWeight", "WEIGHT"), is_paginated=False),
    timeEstimate=_TIME_TRACKING,
    totalTimeSpent=_TIME_TRACKING,
    milestone=Nested(MILESTONE_REF, widget=Widget("WorkItemWidgetMilestone", "MILESTONE"), is_paginated=False),
    parent=Nested(WORK_ITEM_REF, widget=_HIERARCHY, is_paginated=False),
    assignees=Nested(USER_REF, widget=Widget("WorkItemWidgetAssignees", "ASSIGNEES")),
    labels=Nested(LABEL_REF, page_size=30, widget=Widget("WorkItemWidgetLabels", "LABELS")),
    awardEmoji=Nested(REACTION, widget=_REACTIONS_WIDGET),
    **_ISSUE_RELATIONS,
    notes=Nested(NOTE, page_size=60, resource="notes", widget=Widget("WorkItemWidgetNotes", "NOTES")),
)

BOARD = select_fields(
    "Board",
    "id name createdAt updatedAt",
    Locator("board", is_under_area=True),
    lists=Nested(select_fields("BoardList", "id title position listType", label=LABEL_REF), page_size=30),
)
JOB = select_fields(
    "CiJob",
    "id name status kind retried allowFailure createdAt startedAt finishedAt duration queuedDuration coverage "
    "failureMessage",
    stage=select_fields("CiStage", "id name"),
    pipeline=select_fields("Pipeline", "id"),
)
PIPELINE = select_fields(
    "Pipeline",
    "id iid status ref sha source createdAt updatedAt startedAt finishedAt duration queuedDuration coverage",
    Locator("pipeline", "iid", is_under_area=True),
    user=USER_REF,
    upstream=select_fields("Pipeline", "id"),
    mergeRequest=select_fields("MergeRequest", "id"),
    jobs=Nested(JOB, page_size=60, resource="jobs"),
)
RELEASE = select_fields(
    "Release",
    "id name tagName tagPath description releasedAt createdAt",
    Locator("release", "tagName", is_under_area=True),
    author=USER_REF,
    milestones=Nested(MILESTONE_REF, page_size=10),
)
SNIPPET = select_fields(
    "Snippet",
    "id title description visibilityLevel fileName createdAt updatedAt webUrl",
    Locator("snippets", takes_list=True),
    author=USER_REF,
    blobs=Nested(select_fields("SnippetBlob", "path size binary rawPlainData"), page_size=10, resource="snippet_files"),
    notes=Nested(NOTE, page_size=20, resource="snippet_notes"),
)
CONTAINER_REPOSITORY = select_fields("ContainerRepository", "id name path location createdAt updatedAt")

TIMELOG = select_fields(
    "Timelog",
    "id timeSpent spentAt summary",
    user=USER_REF,
    issue=select_fields("Issue", "id iid"),
    mergeRequest=select_fields("MergeRequest", "id iid"),
)
ITERATION = select_fields(
    "Iteration",
    "id iid sequence title description state startDate dueDate createdAt updatedAt webUrl",
    iterationCadence=select_fields("IterationCadence", "id title"),
)
PACKAGE = select_fields("Package", "id name version packageType status createdAt updatedAt")
_VARIABLE = "id key description variableType environmentScope protected masked hidden raw"  # never the value
GROUP_VARIABLE, PROJECT_VARIABLE = (
    select_fields("CiGroupVariable", _VARIABLE),
    select_fields("CiProjectVariable", _VARIABLE),
)
VULNERABILITY = select_fields(
    "Vulnerability",
    "id title description state severity reportType detectedAt updatedAt confirmedAt resolvedAt dismissedAt "
    "dismissalReason resolvedOnDefaultBranch webUrl",
    primaryIdentifier=select_fields("VulnerabilityIdentifier", "name externalType externalId url"),
    scanner=select_fields("VulnerabilityScanner", "name vendor"),
)
