"""The checks that can reject a run after discovery, before the mirror is changed."""

from collections.abc import Collection, Mapping

from copima.exceptions import UsageError
from copima.gitlab.areas import AreaInfo
from copima.planning.plan import CrawlPlan
from copima.steps.areas.matching import ScopeMatcher
from copima.storage.reader import MirrorReader


def require_known_names(
    matcher: ScopeMatcher, plan: CrawlPlan, mirror: MirrorReader, failed_paths: Collection[str | None]
) -> None:
    """Raise UsageError if a --group or --project path is neither on the server nor in the mirror.

    A project in a --projects-from file is a gap instead, unless none of the names exists.
    """
    stored_paths = {area.path.lower() for area in mirror.state.areas.values()}
    unknown = [
        name
        for name in matcher.list_unresolved_names()
        if name.is_explicit
        and not (matcher.get_bound_areas(name) or name.path in stored_paths or name.path in failed_paths)
    ]
    sample = {path for part in plan.parts for path in part.scope.sample}
    if refused := [name for name in unknown if name.path not in sample or len(unknown) == len(matcher.names)]:
        raise UsageError(
            f"{mirror.manifest.host} has no {refused[0].resource[:-1]} {refused[0].path}, or the token cannot see it. "
            "Check the path, and that --group names a group or a personal namespace, and --project a project."
        )


def require_same_instance(
    mirror: MirrorReader, found_areas: Mapping[str, AreaInfo], is_same_account: bool | None, has_lost_all: bool
) -> None:
    """Raise UsageError if more ids have changed their creation time than have kept it.

    A restore from a backup reuses only the newest ids. `is_same_account` is None if the account is new to the mirror,
    and `has_lost_all` means that several areas were expected and none of them was found.
    """
    results = [] if is_same_account is None else [is_same_account]
    for area in mirror.state.areas.values():
        if (found := found_areas.get(area.id)) and found.created_at and area.created_at:
            results.append(found.created_at == area.created_at)
    if results.count(False) > results.count(True) or (has_lost_all and found_areas and not any(results)):
        raise UsageError(
            f"The GitLab at {mirror.manifest.host} is not the instance that {mirror.root} mirrors: its groups, "
            "projects and account have other ids or creation times. Nothing was changed. "
            "Pass another directory as --output."
        )
