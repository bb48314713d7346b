"""For each resource: how to create its records in the fake GitLab, delete them, and deny access to them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from copima.demo import Row
from copima.demo.clock import format_timestamp
from copima.demo.rows import EXTERNAL_URL

DENIED_ROLES = ("admin", "user")
# These need a repository on disk, so tests/e2e/git/test_backup.py covers them.
GIT_ONLY_RESOURCES = ("repositories", "lfs", "wiki_attachments")


class SampleAreas:
    """A group and a project, with one parent row of each type that has nested records."""

    def __init__(self, world, path):
        self.world, self.name_counter = world, count(1)
        self.group, self.project = world.ensure_group(path), world.ensure_project(f"{path}/app")
        self.git, self.root_sha = self.project["git"], world.push_commit(self.project)
        self.issue, self.snippet = world.add_row("issues", self.project), world.add_row("snippets", self.project)
        self.pipeline, self.invited_groups = world.add_row("pipelines", self.project), []

    def add_rows(self, resource, owner, count, **fields):
        return [self.world.add_row(resource, owner, **fields) for _ in range(count)]

    def add_to_group_and_project(self, resource, count):
        return self.add_rows(resource, self.group, count) + self.add_rows(resource, self.project, count)

    def generate_names(self, count):
        return [f"name{next(self.name_counter)}" for _ in range(count)]

    def add_members(self, count):
        users = self.add_rows("users", None, count)
        return [self.world.add_row("members", area, user=user) for area in (self.group, self.project) for user in users]

    def add_shares(self, count):
        """Add `count` shares. Each has a new invited group, which remains when the share is deleted."""
        while len(self.invited_groups) < (share_count := len(self.project.get_list("shares"))) + count:
            self.invited_groups.append(self.world.add_row("groups", self.group))
        groups = self.invited_groups[share_count : share_count + count]
        return [
            self.world.add_row("shares", area, group=group) for area in (self.group, self.project) for group in groups
        ]

    def add_to_threads(self, resource, count, **fields):
        """Add `count` rows to an issue and to a merge request. As in GitLab, their `updatedAt` advances."""
        threads = [self.issue, self.world.add_row("merge_requests", self.project)]
        self.world.update_row(self.issue)
        return [row for thread in threads for row in self.add_rows(resource, thread, count, **fields)]

    def add_issue_links(self, count):
        self.world.update_row(self.issue)
        targets = self.add_rows("issues", self.project, count)
        return [self.world.add_row("issue_links", self.issue, target=other) for other in targets]

    def add_issue_children(self, count):
        self.world.update_row(self.issue)
        return self.add_rows("issues", self.project, count, type="TASK", parent=self.issue)

    def add_closing_merge_requests(self, count):
        self.world.update_row(self.issue)
        merge_requests = self.add_rows("merge_requests", self.project, count)
        return [self.world.add_row("closing_merge_requests", self.issue, mergeRequest=each) for each in merge_requests]

    def add_packages(self, count):
        variants = ({}, {"packageType": "TERRAFORM_MODULE"}, {"status": "HIDDEN"}, {"version": None})
        return [row for fields in variants for row in self.add_rows("packages", self.project, count, **fields)]

    def add_package_files(self, count):
        """Add a package with `count` files. Each file's content is its name."""
        files = [(name, name.encode()) for name in self.generate_names(count)]
        return self.add_rows("packages", self.project, 1, packageType="GENERIC", files=files)

    def add_release_files(self, count):
        (package,) = self.add_package_files(count)
        prefix = f"/api/v4/projects/{self.project.number}/packages/generic/{package['name']}/{package['version']}"
        links = [f"{EXTERNAL_URL}{prefix}/{name}" for name, _ in package["files"]]
        return [package, *self.add_rows("releases", self.project, 1, links=links)]

    def add_pipelines(self, count):
        children = self.add_rows("pipelines", self.project, count, source="parent_pipeline")
        return children + self.add_rows("pipelines", self.project, count)

    def add_attachments(self, count):
        threads = [self.world.add_row("epics", self.group), self.issue]
        uploads = [(thread, row) for thread in threads for row in self.add_rows("attachments", thread.area, count)]
        return [self.world.add_row("notes", thread, body=upload["link"]) for thread, upload in uploads]

    def add_snippet_files(self, count):
        return self.add_rows("snippets", self.project, 1, files=dict.fromkeys(self.generate_names(count), b"text\n"))

    def push_files(self, branch, count):
        return self.world.push_commit(
            self.project, branch, {f"src/{name}": f"{name}\n".encode() for name in self.generate_names(count)}
        )

    def add_refs(self, refs, count):
        names = self.generate_names(count)
        self.world.update_row(self.project, lastActivityAt=format_timestamp(self.world.clock.get_time()))
        refs |= dict.fromkeys(names, self.root_sha)
        return [lambda name=name: refs.pop(name) for name in names]

    def add_topic_branch(self, commit_count, file_count):
        (branch,) = self.generate_names(1)
        for _ in range(commit_count):
            self.push_files(branch, file_count)
        return [lambda: self.git.branches.pop(branch)]

    def add_files(self, count):
        paths = self.git.commits[self.push_files("main", count)].changes
        return [lambda: self.world.push_commit(self.project, "main", dict.fromkeys(paths))]

    def add_closed_merge_request(self, commit_count, file_count):
        """Add a merge request whose source branch is deleted, so that its commits are unreachable from any branch."""
        (branch,) = self.generate_names(1)
        head = [self.push_files(branch, file_count) for _ in range(commit_count)][-1]
        merge_request = self.world.add_row(
            "merge_requests", self.project, sourceBranch=branch, state="closed", diffHeadSha=head
        )
        self.git.internal_refs[f"refs/merge-requests/{merge_request['iid']}/head"] = self.git.branches.pop(branch)
        return [merge_request]

    def delete_records(self, created):
        for item in created:
            self.world.delete_row(item) if isinstance(item, Row) else item()


@dataclass
class RecordFactory:
    # Takes the sample areas and a count. Returns the created rows, or functions that undo the creation.
    create_records: Callable
    # Denies access as GitLab does. None for a list that GitLab filters but never denies.
    deny_access: Callable | None


def create_field_denier(field, *area_names):
    return lambda areas: [
        areas.world.deny_field(getattr(areas, area), field, *DENIED_ROLES) for area in area_names or ["project"]
    ]


def create_feature_disabler(feature, area="project"):
    return lambda areas: areas.world.disable_feature(getattr(areas, area), feature)


def create_row_generator(resource, owner="project", **fields):
    return lambda areas, count: areas.add_rows(resource, owner and getattr(areas, owner), count, **fields)


def create_group_and_project_factory(resource, field=None):
    return RecordFactory(
        lambda areas, count: areas.add_to_group_and_project(resource, count),
        create_field_denier(field or resource, "group", "project"),
    )


def create_thread_event_factory(resource):
    return RecordFactory(lambda areas, count: areas.add_to_threads(resource, count), DISABLE_ISSUES)


def deny_members(areas):
    create_field_denier("groupMembers", "group")(areas)
    create_field_denier("projectMembers")(areas)


def expire_licence(areas):
    areas.world.deny_field(areas.world.admin, "auditEvents", *DENIED_ROLES)


DISABLE_ISSUES, DISABLE_MERGE_REQUESTS = create_feature_disabler("issues"), create_feature_disabler("mergeRequests")
DISABLE_CI, DISABLE_SNIPPETS, DENY_REPOSITORY = (
    create_feature_disabler("jobs"),
    create_feature_disabler("snippets"),
    create_field_denier("repository"),
)

FACTORIES = {
    "groups": RecordFactory(create_row_generator("groups", "group"), None),
    "projects": RecordFactory(create_row_generator("projects", "group"), None),
    "users": RecordFactory(create_row_generator("users", None), None),
    "members": RecordFactory(SampleAreas.add_members, deny_members),
    "shares": RecordFactory(SampleAreas.add_shares, None),
    "labels": create_group_and_project_factory("labels"),
    "milestones": create_group_and_project_factory("milestones"),
    "issues": RecordFactory(create_row_generator("issues"), DISABLE_ISSUES),
    "merge_requests": RecordFactory(create_row_generator("merge_requests"), DISABLE_MERGE_REQUESTS),
    "epics": RecordFactory(create_row_generator("epics", "group"), create_feature_disabler("epics", "group")),
    "notes": create_thread_event_factory("notes"),
    "boards": create_group_and_project_factory("boards"),
    "pipelines": RecordFactory(SampleAreas.add_pipelines, DISABLE_CI),
    "jobs": RecordFactory(create_row_generator("jobs", "pipeline"), DISABLE_CI),
    "releases": RecordFactory(create_row_generator("releases"), create_field_denier("releases")),
    "snippets": RecordFactory(create_row_generator("snippets"), DISABLE_SNIPPETS),
    "container_repositories": RecordFactory(
        create_row_generator("container_repositories"), create_feature_disabler("containerRegistry")
    ),
    "audit_events": RecordFactory(
        create_row_generator("audit_events", "group"), create_field_denier("auditEvents", "group")
    ),
    "branches": RecordFactory(lambda areas, count: areas.add_refs(areas.git.branches, count), DENY_REPOSITORY),
    "tags": RecordFactory(lambda areas, count: areas.add_refs(areas.git.tags, count), DENY_REPOSITORY),
    "commits": RecordFactory(lambda areas, count: areas.add_topic_branch(count, 1), DENY_REPOSITORY),
    "tree": RecordFactory(SampleAreas.add_files, DENY_REPOSITORY),
    "files": RecordFactory(SampleAreas.add_files, DENY_REPOSITORY),
    "file_sizes": RecordFactory(SampleAreas.add_files, DENY_REPOSITORY),
    "commit_diffs": RecordFactory(lambda areas, count: areas.add_topic_branch(1, count), DENY_REPOSITORY),
    "commit_files": RecordFactory(lambda areas, count: areas.add_topic_branch(1, count), DENY_REPOSITORY),
    "commit_comments": RecordFactory(
        lambda areas, count: areas.add_rows("commit_comments", areas.project, count, sha=areas.root_sha),
        DENY_REPOSITORY,
    ),
    "detached_commits": RecordFactory(lambda areas, count: areas.add_closed_merge_request(count, 1), DENY_REPOSITORY),
    "merge_request_commits": RecordFactory(
        lambda areas, count: areas.add_closed_merge_request(count, 1), DISABLE_MERGE_REQUESTS
    ),
    "merge_request_files": RecordFactory(
        lambda areas, count: areas.add_closed_merge_request(1, count), DISABLE_MERGE_REQUESTS
    ),
    "label_events": create_thread_event_factory("label_events"),
    "state_events": create_thread_event_factory("state_events"),
    "milestone_events": create_thread_event_factory("milestone_events"),
    "issue_links": RecordFactory(SampleAreas.add_issue_links, DISABLE_ISSUES),
    "issue_children": RecordFactory(SampleAreas.add_issue_children, DISABLE_ISSUES),
    "closing_merge_requests": RecordFactory(SampleAreas.add_closing_merge_requests, DISABLE_ISSUES),
    "timelogs": RecordFactory(
        lambda areas, count: areas.add_rows("timelogs", areas.project, count, issue=areas.issue), DISABLE_ISSUES
    ),
    "iterations": RecordFactory(
        create_row_generator("iterations", "group"), create_field_denier("iterations", "group")
    ),
    "wikis": create_group_and_project_factory("wikis"),
    "personal_snippets": RecordFactory(create_row_generator("personal_snippets", None), None),
    "snippet_files": RecordFactory(SampleAreas.add_snippet_files, DISABLE_SNIPPETS),
    "snippet_notes": RecordFactory(create_row_generator("snippet_notes", "snippet"), DISABLE_SNIPPETS),
    "attachments": RecordFactory(SampleAreas.add_attachments, create_field_denier("attachments", "group", "project")),
    "job_logs": RecordFactory(create_row_generator("jobs", "pipeline"), DISABLE_CI),
    "artifacts": RecordFactory(
        create_row_generator("jobs", "pipeline", artifacts=b"PK\x05\x06" + bytes(18)), DISABLE_CI
    ),
    "release_files": RecordFactory(SampleAreas.add_release_files, create_field_denier("releases")),
    "package_files": RecordFactory(SampleAreas.add_package_files, create_field_denier("packages")),
    "environments": RecordFactory(
        create_row_generator("environments", state="stopped"), create_field_denier("environments")
    ),
    "deployments": RecordFactory(create_row_generator("deployments"), create_field_denier("deployments")),
    "packages": RecordFactory(SampleAreas.add_packages, create_field_denier("packages")),
    "ci_variables": create_group_and_project_factory("ci_variables", "ciVariables"),
    "project_audit_events": RecordFactory(
        create_row_generator("project_audit_events"), create_field_denier("auditEvents")
    ),
    "instance_audit_events": RecordFactory(create_row_generator("instance_audit_events", None), expire_licence),
    "events": RecordFactory(create_row_generator("events"), create_field_denier("events")),
    "protected_branches": RecordFactory(
        create_row_generator("protected_branches"), create_field_denier("protectedBranches")
    ),
    "personal_access_tokens": RecordFactory(create_row_generator("personal_access_tokens", None), None),
    "access_tokens": create_group_and_project_factory("access_tokens"),
    "deploy_keys": RecordFactory(create_row_generator("deploy_keys"), create_field_denier("deploy_keys")),
    "deploy_tokens": create_group_and_project_factory("deploy_tokens"),
    "approval_rules": RecordFactory(create_row_generator("approval_rules"), create_field_denier("approval_rules")),
    "approval_settings": RecordFactory(lambda areas, count: [], create_field_denier("approval_rules")),
    **dict.fromkeys(("merge_settings", "group_settings"), RecordFactory(lambda areas, count: [], None)),
    "project_features": RecordFactory(lambda areas, count: [], None),  # each project has one
    "vulnerabilities": RecordFactory(create_row_generator("vulnerabilities"), create_field_denier("vulnerabilities")),
}
