"""The tasks of a fetch, in execution order."""

from urllib.parse import quote

from copima.core.tasks import REQUEST_COST, TASK_COST, Task
from copima.gitlab.areas import AreaInfo
from copima.storage.repositories import RepositoryKind
from copima.streams import StreamKey

NEW_FETCHES = "new"


class GitTask(Task, frozen=True):
    transport = "git"

    area_id: str
    kind: RepositoryKind = "repository"
    # The tags have not been listed through REST, because Git's list of refs determines whether there are any.
    defers_tags: bool = False

    @property
    def stream(self) -> StreamKey:
        return StreamKey(self.area_id, "repositories" if self.kind == "wiki" else "commits")


class CheckBackup(GitTask, frozen=True):
    """Check the stored objects, since the server will omit those that the fetch request reports as stored."""


class ListGitRefs(GitTask, frozen=True):
    @property
    def batch_key(self) -> str:
        return NEW_FETCHES

    @property
    def cost(self) -> int:
        return TASK_COST + REQUEST_COST

    @property
    def remaining_cost(self) -> int:
        return 2 * self.cost


class FetchPack(GitTask, frozen=True):
    @property
    def cost(self) -> int:
        return TASK_COST + REQUEST_COST


class ReadClone(GitTask, frozen=True):
    """Produce the next batch of records from the fetched repository."""


def get_repository_path(area: AreaInfo, kind: RepositoryKind = "repository") -> str:
    """Return the path under the configured host. The project's `httpUrlToRepo` could point to any host."""
    return f"/{quote(area.path)}{'.wiki' if kind == 'wiki' else ''}.git"
