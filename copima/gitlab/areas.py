"""The attributes of a group or project that decide how it is crawled."""

import orjson
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from copima.records import INSTANCE, Record

GUEST, REPORTER, DEVELOPER = 10, 20, 30
IMPORT_IN_PROGRESS_STATUSES = ("scheduled", "started")
ROLE_FIELDS = ("maxAccessLevel", "statistics")


class AreaInfo(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    path: str = ""
    created_at: str | None = None
    web_url: str | None = None
    # The account's access level, if the server reports it.
    access_level: int | None = None
    is_public: bool = False
    has_wiki: bool = True
    last_activity_at: str | None = None
    has_public_jobs: bool | None = None
    is_importing: bool = False
    is_archived: bool = False
    # The account can use the area's issues or merge requests.
    has_threads: bool = True
    # GitLab reports a repository as empty if it has no branches, and also if its storage is missing.
    is_repository_empty: bool = False
    has_repository: bool = False
    default_branch: str | None = None
    # Both are None if the account may not read the project's statistics.
    commit_count: int | None = None
    repository_size: int | None = None
    # The parts of the crawl's plan whose scope includes the area.
    part_indexes: tuple[int, ...] = ()
    is_in_shard: bool = True

    @classmethod
    def from_record(cls, record: Record) -> AreaInfo:
        repository, statistics = record.get("repository") or {}, record.get("statistics")
        return cls(
            id=record["id"],
            path=record.get("fullPath") or "",
            created_at=record.get("createdAt"),
            web_url=record.get("webUrl"),
            access_level=(record.get("maxAccessLevel") or {}).get("integerValue"),
            is_public=record.get("visibility") == "public",
            has_wiki=record.get("wikiEnabled") is not False,
            last_activity_at=record.get("lastActivityAt"),
            has_public_jobs=record.get("publicJobs"),
            is_importing=record.get("importStatus") in IMPORT_IN_PROGRESS_STATUSES,
            is_archived=record.get("archived") is True,
            has_threads=record.get("issuesEnabled") is not False or record.get("mergeRequestsEnabled") is not False,
            is_repository_empty=repository.get("empty") is True,
            has_repository=repository.get("exists") is True,
            default_branch=repository.get("rootRef"),
            commit_count=int(statistics.get("commitCount") or 0) if statistics else None,
            repository_size=int(statistics.get("repositorySize") or 0) if statistics else None,
        )

    @property
    def role(self) -> int | None:
        """The access level or, where the server lacks `maxAccessLevel`, whether it is at least Reporter."""
        if self.access_level is not None or self.id == INSTANCE:
            return self.access_level
        return GUEST if self.commit_count is None else REPORTER

    @property
    def repository_hash(self) -> int:
        """A hash that changes with the default branch and on lost access. Neither updates `lastActivityAt`."""
        values = [self.is_repository_empty, self.has_repository, self.default_branch, self.commit_count]
        return xxh3_64_intdigest(orjson.dumps(values))
