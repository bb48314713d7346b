"""Discovery. Its records and gaps are staged until the run is validated, so that a rejected run changes nothing."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched
from typing import Final

import msgspec
import orjson

from copima.core.staging import StagingStore
from copima.core.tasks import ResponseBatch, StagedValue, Task
from copima.core.transports import LocalTask
from copima.gitlab.areas import AreaInfo
from copima.gitlab.graphql.complexity import format_literal
from copima.gitlab.graphql.tasks import FetchPage, GraphQLTask, ListReference, create_lookup_tasks
from copima.gitlab.resources import AREA_RESOURCES, get_area_resource
from copima.planning.access import FetchOptions
from copima.planning.saved import SavedScope, seal_namespace
from copima.privacy.pseudonymizer import NullPseudonymizer, get_namespace
from copima.privacy.purge.log import load_finished_purges
from copima.privacy.purge.rules import PurgeRules
from copima.records import INSTANCE, Gap, GapCode, Record, get_numeric_id, is_group
from copima.steps.access import CheckAdministrator
from copima.steps.areas import lookups, validation
from copima.steps.areas.filtering import AREAS_PER_BATCH, DROPPED, AreaFilter, FilterAreas
from copima.steps.areas.lookups import GROUPS_SOURCE, NAMESPACE, PROJECTS_SOURCE, FetchGroupPaths, TraceArea
from copima.steps.areas.matching import ScopeMatcher
from copima.steps.areas.opening import list_opened_streams
from copima.steps.base import Handlers
from copima.steps.targets import CrawlTargets
from copima.storage.compaction import report_restore
from copima.storage.deletion import select_removable_areas
from copima.storage.directories import AreaLocation, DirectoryPlan, copy_area_records
from copima.storage.journal import Transaction
from copima.storage.mirror import Mirror
from copima.storage.streams import StreamTracker
from copima.streams import StreamKey, SyncMode

logger = logging.getLogger(__name__)
NAME: Final = "areas"
MAX_UNCONFIRMED_REMOVAL_SHARE = 1 / 5
# How a staged area was found: in a listing or by its path, below a named group, or by its id after it went missing.
LISTED, DESCENDANT, RECHECKED = "listed", "descendant", "rechecked"


class EmitAreas(LocalTask, frozen=True):
    """Store staged records, and gaps."""

    area_ids: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()

    @property
    def stream(self) -> StreamKey:
        return StreamKey(INSTANCE, "projects")


class AreasStep:
    def __init__(
        self,
        mirror: Mirror,
        staging: StagingStore,
        tracker: StreamTracker,
        targets: CrawlTargets,
        saved_scope: SavedScope,
        pseudonymizer: NullPseudonymizer,
        account_created_at: str | None,
    ) -> None:
        self._mirror, self._staging, self._tracker, self._targets = mirror, staging, tracker, targets
        self._plan, self._saved_scope, self._pseudonymizer = targets.plan, saved_scope, pseudonymizer
        self._confirms_removals = self._plan.parts[0].options.confirm_removals
        self._account_identity = account_created_at and pseudonymizer.seal(account_created_at)
        self._filter = AreaFilter(staging)
        self.handlers = lookups.create_lookup_handlers() | self._filter.handlers
        self.handlers |= Handlers(local={EmitAreas: self._emit_areas}, batch_processors=[self._stage_results])
        pseudonymizer.load_namespaces(mirror.state.header.sealed_namespaces)

    # Staging

    def _stage_results(self, batch: ResponseBatch) -> None:
        if isinstance(batch.tasks[0], EmitAreas | FilterAreas):
            return
        is_descent = any(isinstance(task, GraphQLTask) and task.target.area_id for task in batch.tasks)
        for records in (each for each in batch.record_batches if each.resource in AREA_RESOURCES):
            for record in records.records:
                if record.get("fullPath"):
                    origin = DESCENDANT if is_descent else LISTED
                    batch.staged_values.append(
                        StagedValue(NAMESPACE, "area", record["id"], origin, orjson.dumps(record))
                    )
                else:
                    detail = "it has no path, so nothing in it is fetched"
                    batch.gaps.append(Gap(INSTANCE, records.resource, "failed", detail, record["id"]))
        for gap in (gap for gap in batch.gaps if gap.resource in AREA_RESOURCES):
            # A path that does not exist is reported once all ways to resolve it have been tried.
            if gap.reason != "denied" or not gap.key or gap.key.startswith("gid://"):
                batch.staged_values.append(StagedValue(NAMESPACE, "gap", repr(gap), body=msgspec.json.encode(gap)))
        batch.record_batches = [each for each in batch.record_batches if each.resource not in AREA_RESOURCES]
        batch.gaps = [gap for gap in batch.gaps if gap.resource not in AREA_RESOURCES]

    def _iterate_records(self) -> Iterator[Record]:
        return map(orjson.loads, self._staging.iterate_bodies(NAMESPACE, "area"))

    def _list_gaps(self) -> list[Gap]:
        return [msgspec.json.decode(body, type=Gap) for body in self._staging.iterate_bodies(NAMESPACE, "gap")]

    def _find_areas(self) -> dict[str, AreaInfo]:
        """Return the staged areas, oldest id first."""
        areas = sorted(map(AreaInfo.from_record, self._iterate_records()), key=lambda area: (len(area.id), area.id))
        return {area.id: area for area in areas}

    def create_matcher(self, found_areas: dict[str, AreaInfo] | None = None) -> ScopeMatcher:
        redirects = self._staging.get_values(NAMESPACE, "redirect")
        found_areas = self._find_areas() if found_areas is None else found_areas
        return ScopeMatcher(self._plan, self._saved_scope, self._pseudonymizer, found_areas, redirects)

    # Phases

    def list_areas(self) -> Iterator[Task]:
        if unnamed := [part.scope for part in self._plan.parts if not part.scope.is_named]:
            is_memberships = all(scope.is_memberships for scope in unnamed)
            yield FetchPage(ListReference(PROJECTS_SOURCE, args={"membership": "true"} if is_memberships else {}))
            yield FetchPage(ListReference(GROUPS_SOURCE, args={"allAvailable": "false"} if is_memberships else {}))
        for resource, path in dict.fromkeys(name[:2] for name in self.create_matcher({}).names):
            yield lookups.create_path_lookup(resource, path)

    def trace_moved_areas(self) -> Iterator[Task]:
        """Yield tasks that resolve named areas after a rename or a transfer, so that they stay in scope."""
        if not any(part.scope.is_named for part in self._plan.parts):
            return
        matcher = self.create_matcher(found_areas := self._find_areas())
        for name in matcher.names:
            bound_ids = matcher.get_bound_areas(name).keys()
            yield from (
                TraceArea(name.resource, get_numeric_id(each), name.path) for each in bound_ids - found_areas.keys()
            )
            if not (bound_ids or matcher.resolve_name(name)):
                yield TraceArea(name.resource, name.path, name.path)
                if name.resource == "groups" and "/" not in name.path:
                    # Only its owner can read a personal namespace (app/policies/namespaces/user_namespace_policy.rb),
                    # so its projects are found by searching the full paths.
                    args = {"search": format_literal(f"{name.path}/"), "searchNamespaces": "true"}
                    yield FetchPage(ListReference(PROJECTS_SOURCE, args=args))

    def list_descendants(self) -> Iterator[Task]:
        has_groups = any(part.scope.groups for part in self._plan.parts)
        for group in self.create_matcher().list_named_groups() if has_groups else ():
            yield FetchPage(ListReference("groups:Group.descendantGroups", group.id, group.path))
            yield FetchPage(ListReference("projects:Group.projects", group.id, group.path))
        if any(_is_missing_group_list(gap) for gap in self._list_gaps()):
            yield FetchGroupPaths("groups:Query/groups")

    def recheck_missing_areas(self) -> Iterator[Task]:
        """Yield lookups of the missing areas. One may have left the scope, or moved between two pages."""
        if len(self._mirror.state.areas) == 1:
            return
        found_areas = self._find_areas()
        missing_ids = self._list_missing_areas(self.create_matcher(found_areas), found_areas)
        self._staging.put_values(StagedValue(NAMESPACE, RECHECKED, area_id) for area_id in missing_ids)
        yield from create_lookup_tasks(PROJECTS_SOURCE, [area_id for area_id in missing_ids if not is_group(area_id)])
        yield from (TraceArea("groups", get_numeric_id(area_id)) for area_id in missing_ids if is_group(area_id))
        if missing_ids and self._tracker.crawl.access.is_admin:
            yield CheckAdministrator((StreamKey(INSTANCE, "projects"),))

    def _list_missing_areas(self, matcher: ScopeMatcher, found_areas: dict[str, AreaInfo]) -> list[str]:
        """Return the areas that this account has fetched before, and that a discovery without failures did not find."""
        gaps = [gap for gap in self._list_gaps() if not _is_missing_group_list(gap)]
        if any(gap.key is None or (gap.reason == "failed" and not gap.key.startswith("gid://")) for gap in gaps):
            return []
        excluded_ids = found_areas.keys() | {gap.key for gap in gaps}
        expected = matcher.list_expected_areas(self._mirror.state.areas)
        return select_removable_areas(
            self._mirror, self._tracker.crawl.access, [a.id for a in expected if a.id not in excluded_ids]
        )

    def validate_run(self) -> Iterator[Task]:
        """Validate the run, and then pass the areas to the user's pipelines and hooks, which affect the directories."""
        found_areas, state = self._find_areas(), self._mirror.state
        matcher = self.create_matcher(found_areas)
        validation.require_known_names(matcher, self._plan, self._mirror, {gap.key for gap in self._list_gaps()})
        known_identity = state.header.account_identities.get(self._tracker.crawl.access.account)
        is_same_account = (
            known_identity == self._account_identity if known_identity and self._account_identity else None
        )
        missing_count = len(self._list_missing_areas(matcher, found_areas))
        has_lost_all = missing_count > 1 and state.areas.keys().isdisjoint(found_areas) and not self._confirms_removals
        validation.require_same_instance(self._mirror, found_areas, is_same_account, has_lost_all)
        for pattern in matcher.list_unmatched_exclusions():
            logger.warning("--exclude %s matches no group or project in the scope. Check its spelling", pattern)
        self._reject_purged_areas(found_areas)
        directories, _ = self._plan_directories(matcher, found_areas, matched_areas := matcher.match_areas())
        if self._plan.record_processors:
            # A group in another shard can have content in this one.
            yield from self._filter.create_tasks(
                area
                for area in matched_areas
                if area.id in directories.placed_ids or (area.part_indexes and is_group(area.id))
            )

    def _reject_purged_areas(self, found_areas: dict[str, AreaInfo]) -> None:
        """Reject the purged areas, including those created in or moved into a purged group after the purge."""
        if purges := load_finished_purges(self._mirror.root):
            rules, get_path = PurgeRules(purges, self._mirror.manifest.host), self._pseudonymizer.get_output_path
            purged_ids = {
                each["id"] for each in self._iterate_records() if rules.is_area_purged(each["id"], get_path(each))
            }
            prefixes = tuple(f"{area.path.lower()}/" for area in found_areas.values() if area.id in purged_ids)
            self._filter.reject_areas(a.id for a in found_areas.values() if f"{a.path.lower()}/".startswith(prefixes))

    def _plan_directories(
        self, matcher: ScopeMatcher, found_areas: dict[str, AreaInfo], matched_areas: list[AreaInfo]
    ) -> tuple[DirectoryPlan, list[Gap]]:
        """Return the directory plan and its gaps. A stored area that left the scope is moved too, but not crawled."""
        stored, locations, gaps = self._mirror.state.areas, [], []
        paths = {record["id"]: self._pseudonymizer.get_output_path(record) for record in self._iterate_records()}
        rejections = self._filter.get_rejections()
        for area in (area for area in matched_areas if area.id not in rejections):
            old = stored.get(area.id)
            if (area.part_indexes and area.is_in_shard) or (
                old and old.path != paths[area.id] and old.is_same_area(area.id, area.created_at)
            ):
                locations.append(AreaLocation(area.id, area.created_at, paths[area.id]))
        missing_ids = self._list_missing_areas(matcher, found_areas)
        expected_count = len(matcher.list_expected_areas(stored)) if missing_ids else 0
        if len(missing_ids) > expected_count * MAX_UNCONFIRMED_REMOVAL_SHARE and not self._confirms_removals:
            detail = (
                f"{len(missing_ids)} of {expected_count} groups and projects are no longer visible, and were left in "
                "place. If that is correct, run again with --confirm-removals"
            )
            gaps.append(Gap(INSTANCE, "projects", "failed", detail, code=GapCode.UNCONFIRMED_REMOVALS))
        dropped_ids = [area_id for area_id, cause in rejections.items() if cause == DROPPED and area_id in stored]
        removed_ids = dropped_ids if gaps else [*dropped_ids, *missing_ids]
        return DirectoryPlan(self._mirror, locations, removed_ids, may_evict=not gaps), gaps

    def assign_directories(self) -> Iterator[Task]:
        mirror, found_areas = self._mirror, self._find_areas()
        self._update_namespaces()
        matcher = self.create_matcher(found_areas)
        matched_areas = matcher.match_areas()
        directories, gaps = self._plan_directories(matcher, found_areas, matched_areas)
        rejections = self._filter.get_rejections()
        gaps += (gap for gap in self._list_reportable_gaps(matcher, found_areas) if gap.key not in rejections)
        gaps += self._filter.list_gaps()
        if directories.reused_ids:
            mirror.commit_transaction(
                Transaction(invalidated_streams=report_restore(mirror, "a new area has an old one's id"))
            )
        if opened_streams := list_opened_streams(mirror, self._iterate_records()):
            mirror.commit_transaction(Transaction(invalidated_streams=opened_streams))
        matcher.save_bindings()
        if self._account_identity:
            mirror.state.header.account_identities[self._tracker.crawl.access.account] = self._account_identity
        placed_ids = directories.placed_ids
        self._record_dropped_areas([area_id for area_id, cause in rejections.items() if cause == DROPPED], placed_ids)
        directories.apply()
        areas = [
            each if each.id in placed_ids else msgspec.structs.replace(each, is_in_shard=False)
            for each in (AreaInfo(area.id) if area.id in rejections else area for area in matched_areas)
        ]
        mirror.index.set_discovered_areas(self._tracker.crawl.number, areas)
        self._targets.set_areas(areas)
        context = msgspec.structs.replace(self._tracker.crawl.access, is_scoped=self._plan.is_narrowed)
        for resource in AREA_RESOURCES:
            mode = SyncMode.FULL if self._plan.covers_saved_scope else SyncMode.FILTERED
            self._tracker.open_stream(StreamKey(INSTANCE, resource), mode, context, FetchOptions())
        # A record whose field has failed keeps the stored value, so the gaps are committed first.
        yield EmitAreas(gaps=tuple(gaps))
        for area_ids in batched((each for each in found_areas if each in placed_ids), AREAS_PER_BATCH, strict=False):
            yield EmitAreas(area_ids)

    def _record_dropped_areas(self, dropped_ids: list[str], placed_ids: set[str]) -> None:
        """Mark `dropped_ids` before their directories are removed, so that the history does not log them as `gone`."""
        index, scope = self._mirror.index, self._mirror.state.header.scope
        scope.dropped_areas = sorted({*scope.dropped_areas, *dropped_ids} - placed_ids)
        for area_id in (dropped_id for dropped_id in dropped_ids if dropped_id in self._mirror.state.areas):
            stream = StreamKey(INSTANCE, get_area_resource(area_id))
            index.mark_dropped(stream, area_id, None, self._tracker.crawl.number, 0)
        index.commit()

    def _list_reportable_gaps(self, matcher: ScopeMatcher, found_areas: dict[str, AreaInfo]) -> Iterator[Gap]:
        gaps = [gap for gap in self._list_gaps() if not _is_missing_group_list(gap)]
        # The gap in a group's list of descendants belongs to the flat list, with that group as its key.
        yield from (replace(gap, area=INSTANCE, key=gap.key or gap.area or None) for gap in gaps)
        gap_keys = {gap.key for gap in gaps}
        for name in (name for name in matcher.list_unresolved_names() if name.path not in gap_keys):
            detail = f"no such {name.resource[:-1]}, or the token cannot see it"
            yield Gap(INSTANCE, name.resource, "denied", detail, name.path, GapCode.AREA_NOT_FOUND)
        origins = self._staging.get_values(NAMESPACE, "area")
        if any(
            origin == DESCENDANT and not matcher.is_named(found_areas[area_id]) for area_id, origin in origins.items()
        ):
            detail = "a named group or project moved while it was being looked up. The next run follows it"
            yield Gap(INSTANCE, "projects", "failed", detail)

    def _update_namespaces(self) -> None:
        """Merge this crawl's namespaces with the saved ones, so that no earlier pseudonym is stored in clear text."""
        if self._pseudonymizer.fingerprint:
            header, namespaces = self._mirror.state.header, set(map(get_namespace, self._iterate_records()))
            sealed = sorted(seal_namespace(self._pseudonymizer, *namespace) for namespace in namespaces)
            # If a name was reassigned between a user and a group, the later entry has precedence.
            header.sealed_namespaces = [*sorted(set(header.sealed_namespaces).difference(sealed)), *sealed]
            self._pseudonymizer.load_namespaces(header.sealed_namespaces)

    def _emit_areas(self, task: EmitAreas, batch: ResponseBatch) -> None:
        batch.gaps += task.gaps
        batch.is_filtered = True
        self._filter.add_records(task.area_ids, batch)

    def finish_discovery(self) -> None:
        self._tracker.close_streams(AREA_RESOURCES)
        copy_area_records(self._mirror, self._tracker.crawl)


def _is_missing_group_list(gap: Gap) -> bool:
    return gap.resource == "groups" and gap.code == GapCode.LIST_NOT_SUPPORTED
