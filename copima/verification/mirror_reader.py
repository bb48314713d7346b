"""Read-only access to a mirror for the sample verification."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from copima.exceptions import CopimaError
from copima.gitlab.resources import get_listing_resources
from copima.records import INSTANCE, Gap, Record, is_group
from copima.storage.coverage import get_coverage
from copima.storage.lines import decode_object, read_lines
from copima.storage.reader import open_mirror
from copima.storage.summary import FINISHED_STATES
from copima.storage.views import WATERMARK_MARGIN_SECONDS
from copima.streams import StreamKey
from copima.utils.filesystem import get_file_size


@dataclass(frozen=True)
class Project:
    id: str  # the global id
    path: str  # as the mirror stores it, which is a pseudonym in a pseudonymized mirror


@dataclass(frozen=True)
class StreamCoverage:
    """The recorded coverage of one resource of one project. The times are on the server's clock."""

    fetched_at: datetime  # the mirror contains every change before this time
    full_refresh_at: datetime  # the same for changes that a sync cannot detect
    updated_after: datetime | None  # the --since filter
    gaps: list[Gap]


@dataclass(frozen=True)
class AccessSource:
    """An area whose members and shares decide access to a project. The keys are numeric ids."""

    id: str
    path: str
    member_levels: dict[str, int]
    share_levels: dict[str, int]
    is_complete: bool
    locks_sharing: bool
    # The stream's files differ from those that the crawl wrote.
    is_modified: bool


@dataclass
class ProjectGrants:
    # By numeric user id.
    levels: dict[str, int] = field(default_factory=dict)
    # The users whom `members/all` must list.
    listed_user_ids: set[str] = field(default_factory=set)
    sources: list[AccessSource] = field(default_factory=list)
    # Only an administrator's crawl has the shares with all groups.
    may_lack_shares: bool = True


class SampledMirror:
    def __init__(self, root: Path, state_directory: Path | None = None) -> None:
        self._mirror = mirror = open_mirror(root, state_directory)
        self.root = root
        self.host, self.is_pseudonymized = mirror.manifest.host, bool(mirror.manifest.pseudonyms)
        self.has_inherited_members = any(context.includes_inherited for context in mirror.state.header.contexts)
        self.has_record_hooks = mirror.state.header.has_record_hooks
        # The numeric id of each user who has crawled the mirror, or "anonymous".
        self.account_ids = {account.partition("/")[0] for account in mirror.manifest.accounts}
        state = step.state if (step := mirror.get_steps().get("resources")) else "not started"
        if state not in FINISHED_STATES:
            raise CopimaError(f"The resources step of {root} is {state}. Finish it with `copima crawl`, then verify.")

    def list_projects(self) -> list[Project]:
        areas = self._mirror.state.areas.values()
        return [Project(area.id, area.path) for area in areas if area.id != INSTANCE and not is_group(area.id)]

    def read_records(self, project: Project, resource: str) -> Iterator[Record]:
        """Yield the records of `resource` in `project`. Invalid lines are skipped, and so are reported as missing."""
        records = map(decode_object, read_lines(self._mirror.get_file_path(StreamKey(project.id, resource))))
        return (record for record in records if record and "id" in record)

    def get_size(self, project: Project, resource: str) -> int:
        """Return the size in bytes of the records of `resource` in `project`."""
        return get_file_size(self._mirror.get_file_path(StreamKey(project.id, resource)))

    def get_coverage(self, project: Project, resource: str) -> StreamCoverage | None:
        """Return the coverage of `resource` in `project`, or None if the mirror has not recorded a fetch of it."""
        state = self._mirror.state
        if get_coverage(state, project.id, resource).status == "never_fetched":
            return None
        gaps = [
            Gap(area_id, resource, gap.reason, gap.detail, gap.key, gap.code)
            for area_id in (INSTANCE, project.id)
            if (stream := state.find_stream(area_id, resource))
            for gap in stream.list_gaps()
        ]
        streams = filter(None, (state.find_stream(project.id, name) for name in get_listing_resources(resource)))
        checkpoints = [state.get_checkpoint(stream.views[-1]) for stream in streams if stream.views]
        listed = [checkpoint for checkpoint in checkpoints if checkpoint.refreshed_at is not None]
        started_at = datetime.fromisoformat(
            self._mirror.manifest.steps["resources"].started_at or "1970-01-01T00:00:00Z"
        )
        since = (
            max((each.options.since or 0 for each in listed), default=0)
            if resource in get_listing_resources(resource)
            else 0
        )
        return StreamCoverage(
            min((_convert_watermark(each.watermark or each.refreshed_at or 0) for each in listed), default=started_at),
            min((datetime.fromtimestamp(each.refreshed_at or 0, UTC) for each in listed), default=started_at),
            datetime.fromtimestamp(since, UTC) if since else None,
            gaps,
        )


def _convert_watermark(watermark: float) -> datetime:
    """Return the time at which the crawl with this watermark began."""
    return datetime.fromtimestamp(watermark + WATERMARK_MARGIN_SECONDS, UTC)
