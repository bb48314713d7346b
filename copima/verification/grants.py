"""Reads the rows of the view `effective_access` for the sampled projects, and the view's inputs."""

from collections.abc import Collection
from pathlib import Path

from copima.analysis.tables import format_value_list
from copima.analysis.views import open_views
from copima.records import get_numeric_id
from copima.storage.coverage import get_coverage
from copima.storage.lines import measure_file
from copima.storage.reader import MirrorReader
from copima.streams import StreamKey
from copima.verification.mirror_reader import AccessSource, ProjectGrants

INPUT_RESOURCES = ("members", "shares")
# `members/all` omits the owner of a personal namespace, and those who access a project through two shares, unless they
# have another grant. The role that it reports is the highest of all (app/finders/members_finder.rb).
ROLES_SQL = """
SELECT _area, user_id, max(access_level), bool_or(grant_type != 'namespace_owner' AND intermediate_group ISNULL)
FROM effective_access WHERE _area IN {ids} GROUP BY ALL
"""
SOURCES_SQL = """
SELECT
    sources._area, source_id, area_tree._area_path,
    (SELECT list((user_id, access_level)) FROM effective_access WHERE _area = source_id AND grant_type = 'direct'),
    (SELECT list((group_id, group_access_level)) FROM shares WHERE _area = source_id),
    source_id IN (SELECT _area FROM effective_access_gaps WHERE reason = 'namespace_owner'),
    locks_sharing
FROM (SELECT DISTINCT _area, source_area AS source_id FROM access_sources WHERE _area IN {ids}) AS sources
LEFT JOIN area_tree ON area_tree._area = source_id
ORDER BY source_id != sources._area, area_tree._area_path
"""


def load_grants(root: Path, project_ids: Collection[str]) -> dict[str, ProjectGrants]:
    with open_views(root, use_cache=False) as views:
        views.load_views("effective_access", "effective_access_gaps", "access_sources", "area_tree", "shares")
        grants = {each: ProjectGrants(may_lack_shares=not views.is_administrator_mirror) for each in project_ids}
        ids, mirror = format_value_list(project_ids), views.mirror
        for project_id, user_id, level, is_listed in views.db.execute(ROLES_SQL.format(ids=ids)).fetchall():
            grants[project_id].levels[get_numeric_id(user_id)] = level
            if is_listed:
                grants[project_id].listed_user_ids.add(get_numeric_id(user_id))
        rows = views.db.execute(SOURCES_SQL.format(ids=ids)).fetchall()
        for project_id, area_id, path, members, shares, has_gap, locks_sharing in rows:
            is_stored = path is not None and area_id in mirror.state.areas
            is_complete = is_stored and not has_gap and _is_complete(mirror, area_id)
            is_modified = is_stored and _is_modified(mirror, area_id)
            levels = _index_levels(members), _index_levels(shares)
            source = AccessSource(area_id, path or area_id, *levels, is_complete, bool(locks_sharing), is_modified)
            grants[project_id].sources.append(source)
        return grants


def _index_levels(pairs: list[tuple[str, int]] | None) -> dict[str, int]:
    return {get_numeric_id(global_id): level for global_id, level in pairs or ()}


def _is_complete(mirror: MirrorReader, area_id: str) -> bool:
    return all(get_coverage(mirror.state, area_id, resource).status == "complete" for resource in INPUT_RESOURCES)


def _is_modified(mirror: MirrorReader, area_id: str) -> bool:
    streams = (StreamKey(area_id, resource) for resource in INPUT_RESOURCES)
    return not all(measure_file(mirror.get_file_path(s)).has_same_content(mirror.state.get_file(*s)) for s in streams)
