"""Lists the users, and then fetches those that records refer to and that no list contains."""

from collections.abc import Iterator
from functools import cached_property
from typing import Final

import orjson
from msgspec.structs import replace

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, SchedulingInfo, StagedValue, Task
from copima.gitlab.graphql.complexity import format_literal
from copima.gitlab.graphql.tasks import PROBE_PRIORITY, FetchPage, ListReference, PagePosition, create_lookup_tasks
from copima.gitlab.resources.access import extract_private_fields
from copima.gitlab.rest import RestListHandler, RestPageTask
from copima.gitlab.server_info import ServerInfo
from copima.planning.access import FetchOptions
from copima.planning.plan import CrawlPlan
from copima.privacy.pseudonymizer import NullPseudonymizer
from copima.records import INSTANCE, Gap, Record, get_numeric_id
from copima.steps.base import Handlers
from copima.steps.targets import CrawlTargets, StreamTarget
from copima.storage.index import RecordIndex
from copima.storage.streams import StreamTracker
from copima.streams import StreamKey, SyncMode

NAME: Final = "users"
USERS = StreamKey(INSTANCE, "users")
LIST_SOURCE, SINGLE_SOURCE = "users:Query.users", "users:Query.user"
ID_PREFIX = "gid://gitlab/User/"


class FetchPrivateFields(RestPageTask, frozen=True):
    """Stage the fields that only an administrator gets, and only through REST."""


def lists_all_users(plan: CrawlPlan, server: ServerInfo) -> bool:
    return bool(server.user) and any(part.lists_all_users for part in plan.parts)


class UsersStep:
    def __init__(
        self,
        index: RecordIndex,
        staging: StagingStore,
        tracker: StreamTracker,
        targets: CrawlTargets,
        server: ServerInfo,
        pseudonymizer: NullPseudonymizer,
        has_run_before: bool,
    ) -> None:
        self._index, self._staging, self._tracker, self._targets = index, staging, tracker, targets
        self._server, self._pseudonymizer, plan = server, pseudonymizer, targets.plan
        self._is_selected, self._lists_all = "users" in plan.resources, lists_all_users(plan, server)
        # Step 3 alone fetches the users that it references, so that a mirror crawled in separate steps is identical.
        follows_references = "resources" in plan.steps and any("users" in part.resources for part in plan.parts)
        self._is_active = self._is_selected or (follows_references and has_run_before)
        self._has_private_fields = self._is_active and any(part.options.private_user_fields for part in plan.parts)
        self.handlers = Handlers(
            request={FetchPrivateFields: _PrivateFieldHandler()}, batch_processors=[self._complete_users]
        )

    @property
    def target(self) -> StreamTarget:
        context = replace(self._tracker.crawl.access, is_scoped=not self._lists_all)
        return StreamTarget(self._targets.instance, "users", context, FetchOptions())

    @property
    def _mode(self) -> SyncMode:
        is_full = self._lists_all or (self._is_selected and self._targets.plan.covers_saved_scope)
        return SyncMode.FULL if is_full else SyncMode.FILTERED

    def fetch_private_fields(self) -> Iterator[Task]:
        if self._has_private_fields and self._server.is_admin:
            yield FetchPrivateFields("users:Query/users")
        elif self._has_private_fields:
            detail = "the private user fields need an administrator's token"
            self._tracker.add_gaps([Gap(*USERS, "denied", detail, "email")])

    def list_users(self) -> Iterator[Task]:
        if self._is_active:
            self._tracker.open_stream(USERS, self._mode, self.target.context, self.target.options)
        if self._lists_all:
            # The list is a long sequence of pages, so each is added to the next query.
            yield FetchPage(ListReference(LIST_SOURCE), scheduling=SchedulingInfo(PROBE_PRIORITY + 1))
        elif any(part.lists_all_users for part in self._targets.plan.parts):
            detail = "listing users needs a token, so only those whom the records refer to are stored"
            self._tracker.add_gaps([Gap(*USERS, "denied", detail, "Query.users")])

    def relist_users(self) -> Iterator[Task]:
        return self.list_users() if self._lists_all and USERS in self._tracker.list_stale_streams() else iter(())

    def _list_unfetched_ids(self) -> list[str]:
        """Return the real ids of the required users that this crawl (for step 3 alone, any crawl) has not fetched."""
        if not self._is_active:
            return []
        is_full, crawl_number = self._mode == SyncMode.FULL, self._tracker.crawl.number
        user_ids = set(self._index.list_referenced_users(None if is_full else self._targets.areas))
        if is_full and not self._lists_all:  # a user who is no longer referenced has not been deleted
            deletable_keys = self._tracker.find_deletions([USERS.resource]).keys.get(USERS, [])
            user_ids.update(int(get_numeric_id(key)) for key in deletable_keys)
        fetched = self._index.list_returned_keys(USERS, crawl_number if self._is_selected else 0)
        stored_ids = sorted(user_id for user_id in user_ids if f"{ID_PREFIX}{user_id}" not in fetched)
        return [f"{ID_PREFIX}{self._pseudonymizer.get_real_user_id(user_id)}" for user_id in stored_ids]

    def fetch_referenced_users(self) -> list[FetchPage]:
        """Return lookups of the unfetched users, unless the full list was fetched: a list by ids omits the same."""
        is_listed = self._lists_all and not any(gap.resource == "users" for gap in self._index.list_crawl_gaps())
        return (
            create_lookup_tasks(LIST_SOURCE, self._list_unfetched_ids()) if self._server.user and not is_listed else []
        )

    def fetch_unlisted_users(self) -> Iterator[Task]:
        """Yield a task per unfetched user. No list has blocked or banned users, and listing requires a token."""
        for user_id in self._list_unfetched_ids():
            yield FetchPage(
                ListReference(SINGLE_SOURCE, args={"id": format_literal(user_id)}), PagePosition(remaining_row_count=1)
            )

    @cached_property
    def _referenced_usernames(self) -> dict[int, str | None]:
        return self._index.list_referenced_users()

    def _complete_users(self, batch: ResponseBatch) -> None:
        """Add the private fields. An unreadable user is stored with the fields that its references contain."""
        users = [
            record for records in batch.record_batches if records.resource == "users" for record in records.records
        ]
        if self._has_private_fields and users:
            fields = self._staging.get_values(NAME, "private", (get_numeric_id(user["id"]) for user in users))
            for user in users:
                user.update(orjson.loads(fields.get(get_numeric_id(user["id"]), "{}")))
        denied_ids = {gap.key for gap in batch.gaps if gap.resource == "users" and gap.reason == "denied" and gap.key}
        for user_id in sorted(denied_ids - {user["id"] for user in users}):
            stored_id = self._pseudonymizer.pseudonymize_user_id(user_id)
            if not user_id.startswith(ID_PREFIX):
                continue
            if int(get_numeric_id(stored_id)) not in self._referenced_usernames:  # no record lacks this user
                batch.gaps = [gap for gap in batch.gaps if (gap.resource, gap.key) != (USERS.resource, user_id)]
            elif not self._index.find_rows(USERS, [stored_id]):
                # The references in a pseudonymized mirror have no real username.
                username = (
                    self._referenced_usernames.get(int(get_numeric_id(user_id))) if stored_id == user_id else None
                )
                batch.add_record(USERS, {"id": user_id} | ({"username": username} if username else {}))


class _PrivateFieldHandler(RestListHandler[FetchPrivateFields]):
    def handle_rows(self, task: FetchPrivateFields, rows: list[Record], batch: ResponseBatch) -> None:
        if rows and not any("email" in row for row in rows):
            batch.gaps.append(Gap(*USERS, "denied", "GitLab omitted the private fields", "email"))
        for row in (row for row in rows if "email" in row):
            fields = orjson.dumps(extract_private_fields(row)).decode()
            batch.staged_values.append(StagedValue(NAME, "private", str(row["id"]), fields))
