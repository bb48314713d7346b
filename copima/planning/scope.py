"""The groups and projects that a crawl covers, as the user has named them."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from hashlib import blake2b
from itertools import accumulate
from urllib.parse import urlsplit

from copima.config.options import Options
from copima.planning.area_names import PATH_PATTERN, parse_area_path, parse_project_path, read_project_list

PUBLIC_SITES = ("gitlab.com", "www.gitlab.com")


@dataclass(frozen=True)
class Scope:
    """The paths that a crawl covers. They are in lower case, because GitLab's paths are case-insensitive."""

    # A name in `groups` can also be a personal namespace.
    groups: frozenset[str] = frozenset()
    projects: frozenset[str] = frozenset()
    # The projects of a --projects-from file. One that does not exist is a gap, and not a usage error.
    sample: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()
    # On gitlab.com, a scope of all readable projects would include every public project.
    is_memberships: bool = False
    shard: tuple[int, int] | None = None

    @classmethod
    def from_options(cls, options: Options, sample: Iterable[str] | None = None) -> Scope:
        """Return the scope of `options`. `sample` replaces the content of the --projects-from file."""
        host = str(options.host)
        groups = frozenset(parse_area_path(text, host, "--group") for text in options.group)
        projects = frozenset(parse_project_path(text, host, "--project") for text in options.project)
        if sample is None:
            sample = read_project_list(options.projects_from, host) if options.projects_from else ()
        sample = frozenset(sample)
        excluded = frozenset(parse_area_path(text, host, "--exclude", PATH_PATTERN) for text in options.exclude)
        is_memberships = urlsplit(host).hostname in PUBLIC_SITES and not (groups or projects or sample)
        index, _, count = (options.shard or "").partition("/")
        shard = (int(index), int(count)) if options.shard else None
        return cls(groups, projects | sample, sample - projects, excluded, is_memberships, shard)

    @property
    def is_named(self) -> bool:
        return bool(self.groups or self.projects)

    @property
    def is_narrowed(self) -> bool:
        return self.is_named or self.is_memberships or bool(self.excluded)

    @property
    def is_first_shard(self) -> bool:
        """True for the first shard, which fetches the instance-level lists."""
        return self.shard is None or self.shard[0] == 1

    def names_path(self, path: str) -> bool:
        """Return True if the scope has no names, or if one of them is `path` or an ancestor of it."""
        return not self.is_named or path.lower() in self.projects or not self.groups.isdisjoint(list_ancestors(path))

    def excludes_path(self, path: str) -> bool:
        return any(fnmatchcase(ancestor, pattern) for pattern in self.excluded for ancestor in list_ancestors(path))

    def includes_path(self, path: str) -> bool:
        return self.names_path(path) and not self.excludes_path(path)

    def is_in_shard(self, area_id: str) -> bool:
        """Return True if `area_id` is in this shard. Assignment is by id, so a renamed area keeps its shard."""
        if self.shard is None:
            return True
        return int.from_bytes(blake2b(area_id.encode(), digest_size=8).digest()) % self.shard[1] + 1 == self.shard[0]

    def includes(self, other: Scope) -> bool:
        if self.shard not in (None, other.shard) or not self.excluded <= other.excluded:
            return False
        if self.is_named:
            return other.is_named and all(map(self.names_path, other.groups | other.projects))
        return not self.is_memberships or other.is_memberships


def list_ancestors(path: str) -> list[str]:
    """Return `path` and the paths above it, in lower case."""
    return list(accumulate(path.lower().split("/"), "{}/{}".format))
