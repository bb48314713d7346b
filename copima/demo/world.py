"""The data of the fake instance, and the operations that modify it."""

from collections import Counter, defaultdict
from typing import Any

from copima.demo.clock import HOUR, MINUTE, Clock, format_timestamp, parse_timestamp
from copima.demo.git import FileChanges, Repository
from copima.demo.record_types import get_full_path
from copima.demo.rows import RECORD_TYPES, Row

ADMIN_TOKEN, USER_TOKEN, GUEST_TOKEN = "glpat-demo-admin-token", "glpat-demo-user-token", "glpat-demo-guest-token"
NON_ADMIN_ROLES = ("user", "guest", "anonymous")
THREAD_RESOURCES = ("issues", "merge_requests", "epics")
USER_FIELDS = dict.fromkeys((*THREAD_RESOURCES, "notes", "releases", "snippets", "audit_events"), "author")
USER_FIELDS |= dict.fromkeys(("members", "reactions", "pipelines"), "user")


class World:
    """An in-memory instance. It initially holds only three users, one for each token."""

    def __init__(self) -> None:
        self.clock = Clock()
        self.tables: dict[str, dict[int, Row]] = defaultdict(dict)
        self._sequences: Counter[object] = Counter()
        self.user = self.add_row("users", role="user")
        self.guest = self.add_row("users", role="guest")
        self.admin = self.add_row("users", role="admin", username="root")
        self.tokens = {USER_TOKEN: self.user, GUEST_TOKEN: self.guest, ADMIN_TOKEN: self.admin}

    def get_rows(self, resource: str) -> list[Row]:
        return list(self.tables[resource].values())

    def find_area(self, path: str) -> Row | None:
        """Return the group or project whose full path is `path`, ignoring case, or None."""
        path = path.lower()
        areas = (*self.get_rows("groups"), *self.get_rows("projects"))
        return next(
            (area for area in areas if path.endswith(area["path"].lower()) and get_full_path(area).lower() == path),
            None,
        )

    def ensure_group(self, path: str, **fields: Any) -> Row:
        """Return the group at `path` with `fields` set. Create it and its ancestors if they do not exist."""
        return self._ensure_area("groups", path, fields)

    def ensure_project(self, path: str, **fields: Any) -> Row:
        """Return the project at `path` with `fields` set, creating it if needed. Its namespace may be a user."""
        return self._ensure_area("projects", path, fields)

    def ensure_ghost_user(self) -> Row:
        ghost_users = (user for user in self.get_rows("users") if user["type"] == "GHOST")
        return next(ghost_users, None) or self.add_row("users", username="ghost", name="Ghost User", type="GHOST")

    def add_row(self, resource: str, owner: Row | None = None, /, **fields: Any) -> Row:
        row = Row(RECORD_TYPES[resource], self._next_number(resource), owner, {})
        now = format_timestamp(self.clock.get_time())
        row.fields = {"id": f"gid://gitlab/{row.format_name(row.kind.model_name)}/{row.number}", "createdAt": now}
        row.fields |= {"updatedAt": fields.get("createdAt", now), "iid": str(self._next_number((resource, owner)))}
        if resource in USER_FIELDS:
            row.fields[USER_FIELDS[resource]] = self.user
        row.fields |= fields
        row.fields = row.kind.get_defaults(row) | row.fields
        self.tables[resource][row.number] = row
        self._attach_row(row)
        self._touch_parent(row)
        if resource in (*THREAD_RESOURCES, "notes", "milestones"):
            self._record_activity(row.area)
        return row

    def update_row(self, row: Row, /, **fields: Any) -> None:
        """Set `fields` and advance `updatedAt`. To keep `updatedAt` unchanged, write to `row.fields` directly."""
        row.fields |= {"updatedAt": format_timestamp(self.clock.get_time())} | fields
        self._touch_parent(row)
        if "state" in fields and row.kind.name in THREAD_RESOURCES:
            self._record_activity(row.area)

    def delete_row(self, row: Row) -> None:
        """Delete `row` and its descendants, without changing any other row's `updatedAt`."""
        if row.kind.name == "users":
            self._reassign_to_ghost_user(row)
        self._detach_row(row)
        self._remove_row_tree(row)

    def rename_area(self, area: Row, path: str) -> None:
        self.update_row(area, path=path)

    def transfer_area(self, area: Row, new_parent: Row | None) -> None:
        self._detach_row(area)
        area.owner = new_parent
        self._attach_row(area)
        self.update_row(area)

    def push_commit(
        self,
        project: Row,
        branch: str = "main",
        files: FileChanges | None = None,
        *,
        message: str = "Update files",
        author: Row | None = None,
        commit_time: float | None = None,
        parents: list[str] | None = None,
    ) -> str:
        """Add one commit dated `commit_time`, and return its SHA. A new branch starts at the default branch."""
        git: Repository = project["git"]
        if parents is None:
            parents = git.resolve_ref(f"refs/heads/{branch}") or git.resolve_ref(None)
        if files is None:
            files = {"README.md": f"# Project {project.number}\n\nRevision {self._next_number('revision')}\n".encode()}
        timestamp = int(self.clock.get_time() if commit_time is None else commit_time)
        sha = git.create_commit(parents, message + "\n", (author or self.user)["username"], timestamp, files)
        git.branches[branch] = sha
        git.default_branch = git.default_branch or branch
        for merge_request in project.get_list("mergeRequests"):
            if merge_request["sourceBranch"] == branch and merge_request["state"] == "opened":
                git.internal_refs[f"refs/merge-requests/{merge_request['iid']}/head"] = merge_request.fields[
                    "diffHeadSha"
                ] = sha
                self._touch_row(merge_request)
        self._record_activity(project)
        return sha

    def force_push_branch(self, project: Row, branch: str = "main", dropped_commit_count: int = 1) -> str:
        """Replace the last `dropped_commit_count` commits of `branch` with one new commit, and return its SHA."""
        git: Repository = project["git"]
        parents = [git.branches[branch]]
        for _ in range(dropped_commit_count):
            parents = [parent for sha in parents for parent in git.commits[sha].parents[:1]]
        return self.push_commit(project, branch, message="Rewrite history", parents=parents)

    def create_tag(self, project: Row, name: str, ref: str | None = None) -> None:
        project["git"].tags[name] = project["git"].resolve_ref(ref)[0]
        self._record_activity(project)

    def deny_field(self, row: Row, field: str, *roles: str) -> None:
        """Deny `roles` access to `field`, such as "labels" or "repository". The default is all but "admin"."""
        row.denied_roles[field] = roles or NON_ADMIN_ROLES

    def restrict_row(self, row: Row, *roles: str) -> None:
        """Exclude `row` from the lists and counts that `roles` get. The default is all but "admin"."""
        row.restricted_roles = roles or NON_ADMIN_ROLES

    def redact_rows(self, *rows: Row) -> None:
        """Redact `rows` after pagination: they are still counted, and cause short or empty pages."""
        for row in rows:
            row.hidden = True

    def disable_feature(self, area: Row, feature: str) -> None:
        """Disable "issues", "mergeRequests", "jobs", "snippets", "containerRegistry", "epics" or "repository"."""
        area.fields[f"{feature}Enabled"] = False

    def make_field_fail(self, row: Row, field: str, *, causes_http_500: bool = False) -> None:
        """Make `field` of `row` return a GraphQL error or, with `causes_http_500`, HTTP 500 for the whole request."""
        row.failing_fields[field] = causes_http_500

    def _next_number(self, sequence: object) -> int:
        self._sequences[sequence] += 1
        return self._sequences[sequence]

    def _ensure_area(self, resource: str, path: str, fields: dict[str, Any]) -> Row:
        if area := self.find_area(path):
            area.fields |= fields
            return area
        parent_path, _, name = path.rpartition("/")
        owner = next((user for user in self.get_rows("users") if user["username"] == parent_path), None)
        if parent_path and not owner:
            owner = self.find_area(parent_path) or self.ensure_group(
                parent_path, visibility=fields.get("visibility", "internal")
            )
        return self.add_row(resource, owner, path=name, **fields)

    def _attach_row(self, row: Row) -> None:
        if row.owner:
            row.owner.fields.setdefault(row.format_name(row.kind.list_field), []).append(row)

    def _detach_row(self, row: Row) -> None:
        if row.owner:
            row.owner[row.format_name(row.kind.list_field)].remove(row)

    def _remove_row_tree(self, row: Row) -> None:
        for child in row.get_children():
            self._remove_row_tree(child)
        del self.tables[row.kind.name][row.number]
        row.deleted = True

    def _reassign_to_ghost_user(self, user: Row) -> None:
        """Delete the memberships and tokens of `user`, and reassign the other rows to the ghost user."""
        self.tokens = {token: token_owner for token, token_owner in self.tokens.items() if token_owner is not user}
        for resource, field in USER_FIELDS.items():
            for row in [row for row in self.get_rows(resource) if row[field] is user]:
                if resource == "members":
                    self.delete_row(row)
                else:
                    row.fields[field] = self.ensure_ghost_user()

    def _touch_parent(self, row: Row) -> None:
        """Advance `updatedAt` of a note's thread, of a reaction's note, or of a job's pipeline."""
        if row.owner and row.kind.name == "notes":
            self._touch_row(row.owner)
        elif row.owner and (row.kind.name == "jobs" or row.owner.kind.name == "notes"):
            row.owner.fields["updatedAt"] = format_timestamp(self.clock.get_time())

    def _touch_row(self, row: Row, field: str = "updatedAt", throttle_seconds: int = MINUTE) -> None:
        """Set `field` to the current time, unless it was set in the last `throttle_seconds`, as GitLab does."""
        if self.clock.get_time() - parse_timestamp(row[field]) > throttle_seconds:
            row.fields[field] = format_timestamp(self.clock.get_time())

    def _record_activity(self, area: Row) -> None:
        if area.kind.name == "projects":
            self._touch_row(area, "lastActivityAt", HOUR)
