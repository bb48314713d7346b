"""Finds the inputs of a check that the mirror lacks, and the command that fetches them."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cached_property

from msgspec.structs import replace

from copima.analysis.models import MODELS
from copima.analysis.tables import format_value_list
from copima.analysis.views import MirrorViews
from copima.audit.baseline import (
    Baseline,
    create_earlier_areas,
    create_earlier_grants,
    find_baseline,
    is_fetched_after,
    list_outdated_areas,
)
from copima.audit.checks import Check, Requirement
from copima.audit.results import MissingInput
from copima.config.catalog import OPTIONS
from copima.exceptions import UsageError
from copima.gitlab.resources import AREA_RESOURCES, RESOURCES
from copima.planning.saved import SEALED_OPTIONS
from copima.records import INSTANCE
from copima.storage.coverage import Coverage, CoverageStatus, describe_coverage, get_coverage, list_applicable_areas
from copima.utils.text import format_timestamp

ADMINISTRATOR_TOKEN = "an administrator's token"
# By area id.
type Statuses = dict[str, CoverageStatus]


class AuditInputs:
    """Checks the inputs. Each method without a resource parameter also creates the tables of its requirement."""

    def __init__(
        self,
        views: MirrorViews,
        open_earlier_views: Callable[[datetime], MirrorViews],
        since: datetime | None,
        output_flag: str,
    ) -> None:
        self._views, self._db, self._since, self._output_flag = views, views.db, since, output_flag
        self._open_earlier_views = open_earlier_views
        self._earlier: tuple[MirrorViews, Baseline] | None = None
        self._statuses: dict[str, Statuses] = {}
        self._missing_by_requirement: dict[Requirement, list[MissingInput]] = {}

    def list_missing_inputs(self, check: Check) -> list[MissingInput]:
        missing = [each for name in check.resources.split() for each in self._check_resource(name)]
        for requirement in check.requirements:
            if requirement not in self._missing_by_requirement:
                self._missing_by_requirement[requirement] = list(self._check_requirement(requirement))
            missing += self._missing_by_requirement[requirement]
        names = check.additive_resources.split()
        additive = {name: each for name in names for each in self._check_resource(name)}
        is_total = sum(each.is_total for each in additive.values()) == len(names)
        # One run fetches all of the optional ones.
        optional_names = [name for name in additive if RESOURCES[name].is_optional]
        shared_command = self._format_command(f"--with {','.join(optional_names)}")
        return missing + [
            replace(each, is_total=is_total, command=shared_command if name in optional_names else each.command)
            for name, each in additive.items()
        ]

    def _check_requirement(self, requirement: Requirement) -> Iterator[MissingInput]:
        return {
            Requirement.GRANTS: self._check_grants,
            Requirement.USER_STATES: self._check_user_states,
            Requirement.PRIVATE_USER_FIELDS: self._check_private_fields,
            Requirement.BRANCH_PROTECTION: self._check_branch_protection,
            Requirement.APPROVALS: self._check_approvals,
            Requirement.EARLIER_AREAS: self._check_earlier_areas,
            Requirement.EARLIER_GRANTS: self._check_earlier_grants,
        }[requirement]()

    def _format_command(self, arguments: str = "", name: str = "sync") -> str:
        output = f"--output {shlex.quote(self._output_flag)}" if self._output_flag else ""
        return " ".join(filter(None, ("copima", name, arguments, output)))

    def _list_scope_arguments(self) -> list[str]:
        """Return the flags with which a crawl covers the mirror's areas and no others."""
        manifest = self._views.mirror.manifest
        arguments = ["--host", manifest.host, *(["--pseudonymize"] if manifest.pseudonyms else [])]
        for option in (OPTIONS[name] for name in SEALED_OPTIONS if not manifest.whole_instance):
            if value := (manifest.options or {}).get(option.yaml_key):
                text = ",".join(value) if isinstance(value, list) else str(value)
                arguments += [option.flag, option.name.upper() if manifest.pseudonyms else text]
        return arguments

    def _count_rows(self, query: str) -> int:
        return int(self._db.execute(f"SELECT count(*) FROM ({query})").fetchall()[0][0])

    def _get_statuses(self, resource: str) -> Statuses:
        if resource not in self._statuses:
            state = self._views.mirror.state
            coverages = {each: get_coverage(state, each, resource) for each in list_applicable_areas(state, resource)}
            self._statuses[resource] = {
                area_id: "complete" if self._is_sufficient(area_id, resource, coverage) else coverage.status
                for area_id, coverage in coverages.items()
            }
        return self._statuses[resource]

    def _is_sufficient(self, area_id: str, resource: str, coverage: Coverage) -> bool:
        match coverage.status:
            case "denied":  # the requirements on users say which of them matter
                return resource == "users" and coverage.is_partial
            case "disabled":  # for anyone but an administrator, the feature can be one that is restricted to members
                is_known = resource == "merge_requests" and area_id in self._projects_without_merge_requests
                return is_known or self._views.is_administrator_mirror
            case "filtered":
                return self._covers_audit_period(area_id, resource)
        return coverage.status == "unverified"

    @cached_property
    def _projects_without_merge_requests(self) -> set[str]:
        self._views.load_views("projects")
        query = "SELECT id FROM projects WHERE mergeRequestsAccessLevel.stringValue = 'DISABLED'"
        return {row[0] for row in self._db.execute(query).fetchall()}

    def _covers_audit_period(self, area_id: str, resource: str) -> bool:
        """Return True if the crawl's --since has omitted only records that the audit's --since omits too."""
        state = self._views.mirror.state
        stream = state.find_stream(area_id, resource)
        crawl_since = state.get_checkpoint(stream.views[-1]).options.since if stream and stream.views else None
        return bool(self._since and crawl_since is not None and crawl_since <= self._since.timestamp())

    def _check_resource(self, resource: str) -> Iterator[MissingInput]:
        return self._describe_statuses(resource, Counter(self._get_statuses(resource).values()))

    def _describe_statuses(self, resource: str, counts: Counter[CoverageStatus]) -> Iterator[MissingInput]:
        if counts.keys() <= {"complete"}:
            return
        declaration, prerequisite = RESOURCES[resource], ""
        command = self._format_command(f"--with {resource}" if declaration.is_optional else "")
        if "filtered" in counts:  # a sync would keep the saved --since
            command = self._format_command(shlex.join([*self._list_scope_arguments(), "--only", resource]), "crawl")
        elif "never_fetched" in counts and not declaration.is_optional and resource not in AREA_RESOURCES:
            command = self._format_command(f"--only {resource}")  # the saved options can omit it
        if counts.keys() & {"denied", "disabled"}:
            is_for_administrators = declaration.role == "Administrator"
            prerequisite = ADMINISTRATOR_TOKEN if is_for_administrators else f"the role {declaration.role}"
        has_records = bool(self._views.mirror.state.count_records()[resource])
        is_total = not (counts.keys() & {"complete", "filtered"} or has_records)
        yield MissingInput(f"{resource}: {describe_coverage(counts)}", command, prerequisite, is_total)

    def _check_grants(self) -> Iterator[MissingInput]:
        for resource in (*AREA_RESOURCES, "members"):
            yield from self._check_resource(resource)
        yield from (replace(each, is_total=False) for each in self._check_resource("shares"))
        self._views.load_views("area_tree", "access_sources", "effective_access", "effective_access_gaps")
        statuses = (item for resource in ("members", "shares") for item in self._get_statuses(resource).items())
        incomplete_ids = format_value_list({area_id for area_id, status in statuses if status != "complete"})
        gaps = "FROM effective_access_gaps WHERE reason != 'member_without_user'"
        self._db.execute(
            f"CREATE TEMP TABLE areas_with_missing_grants AS SELECT _area {gaps}"
            f" UNION SELECT _area FROM access_sources WHERE source_area IN {incomplete_ids}"
        )
        rows = self._db.execute(f"SELECT reason, count(DISTINCT _area), min(_area_path) {gaps} GROUP BY 1 ORDER BY 1")
        for reason, area_count, path in rows.fetchall():
            cause = MODELS["effective_access"].gap_causes[reason]
            command = self._format_command("--only users" if reason == "namespace_owner" else "--inherited-members")
            if reason == "namespace_owner" or not self._has_inherited_members:
                yield MissingInput(f"{cause}, for {_count_items(area_count, 'area')}, such as {path}", command)
        if self._has_inherited_members:  # GitLab has then listed the grants whose sources the mirror lacks
            self._db.execute(
                f"DELETE FROM areas_with_missing_grants WHERE _area NOT IN {incomplete_ids} AND _area NOT IN"
                " (SELECT _area FROM effective_access_gaps WHERE reason = 'namespace_owner')"
            )

    @cached_property
    def _has_inherited_members(self) -> bool:
        state = self._views.mirror.state
        streams = (state.find_stream(area_id, "members") for area_id in list_applicable_areas(state, "members"))
        return all(each and each.views and state.get_context(each.views[-1]).includes_inherited for each in streams)

    def _check_user_states(self) -> Iterator[MissingInput]:
        self._views.load_views("users", "effective_access")
        known_users = "SELECT id FROM users WHERE state NOTNULL"
        if count := self._count_rows(f"SELECT user_id FROM effective_access EXCEPT {known_users}"):
            reason = f"users: {_count_items(count, 'user')} with a role could not be read"
            yield MissingInput(reason, self._format_command("--only users"), ADMINISTRATOR_TOKEN)

    def _check_private_fields(self) -> Iterator[MissingInput]:
        self._views.load_views("users")
        known_count = self._count_rows("FROM users WHERE twoFactorEnabled NOTNULL")
        people = "can_sign_in(state) AND is_person(human, bot, username)"
        missing_count = self._count_rows(f"FROM users WHERE twoFactorEnabled ISNULL AND {people}")
        stream = self._views.mirror.state.find_stream(INSTANCE, "users")
        is_denied = any(gap.key == "email" for gap in stream.list_gaps()) if stream else False
        if missing_count or is_denied or not known_count:
            extent = f" for {_count_items(missing_count, 'user')}" if known_count and not is_denied else ""
            reason = f"the private user fields: {'denied' if is_denied else 'never fetched'}{extent}"
            command = self._format_command("--private-user-fields")
            yield MissingInput(reason, command, ADMINISTRATOR_TOKEN, not known_count)

    def _check_branch_protection(self) -> Iterator[MissingInput]:
        self._views.load_views("projects", "branches", "protected_branches")
        rules, branches = self._get_statuses("protected_branches"), self._get_statuses("branches")
        ruled_ids = format_value_list(area_id for area_id, status in rules.items() if status == "complete")
        self._db.execute(f"CREATE TEMP TABLE projects_with_rules AS FROM {ruled_ids} AS ids(_area)")
        exempt_ids = {row[0] for row in self._db.execute("SELECT id FROM projects WHERE archived").fetchall()}
        # Git has no data on branch protection.
        flagged = self._db.execute("SELECT _area FROM branches GROUP BY 1 HAVING count(protected) < count(*)")
        unknown_ids = {row[0] for row in flagged.fetchall()}
        counts = Counter[CoverageStatus]()
        for area_id, status in branches.items():
            is_known = rules.get(area_id) == "complete" or (status == "complete" and area_id not in unknown_ids)
            if area_id not in exempt_ids:
                counts["complete" if is_known else rules[area_id]] += 1
        yield from self._check_resource("projects")
        yield from self._describe_statuses("protected_branches", counts)

    def _check_approvals(self) -> Iterator[MissingInput]:
        self._views.load_views("merge_requests")
        if count := self._count_rows("FROM merge_requests WHERE state = 'merged' AND approvedBy ISNULL"):
            reason = f"the approvals of {_count_items(count, 'merge request')} could not be read"
            yield MissingInput(reason, self._format_command("--retry-failed", "crawl"))

    def _check_earlier_areas(self) -> Iterator[MissingInput]:
        baseline, command = find_baseline(self._views.root, self._since), self._format_command()
        if not baseline:
            yield MissingInput("the mirror has no logged crawl to compare with", command, is_total=True)
            return
        time = format_timestamp(baseline.time.timestamp())
        state = self._views.mirror.state
        if outdated_count := len(list_outdated_areas(state, baseline)):
            is_total = outdated_count == len(state.areas) - 1
            subject = "the mirror" if is_total else _count_items(outdated_count, "area")
            yield MissingInput(f"{subject}: not updated since {time}", command, is_total=is_total)
            if is_total:
                return
        try:
            earlier_views = self._open_earlier_views(baseline.time)
        except UsageError as error:
            yield MissingInput(str(error).removesuffix("."), "", is_total=True)
            return
        create_earlier_areas(self._views, earlier_views, baseline)
        self._earlier = earlier_views, baseline
        if baseline.earlier_since:
            yield MissingInput(f"the history begins at {time}, and of earlier changes only new memberships show", "")

    def _check_earlier_grants(self) -> Iterator[MissingInput]:
        if not self._earlier:
            return
        (earlier_views, baseline), state = self._earlier, self._views.mirror.state
        create_earlier_grants(self._views, earlier_views, baseline)
        for resource in ("members", "shares"):
            if (counts := earlier_views.outline.get_coverage(resource)).keys() - {"complete", "unverified"}:
                yield MissingInput(
                    f"the earlier {resource}: {describe_coverage(counts)}, so old access can seem new", ""
                )
            streams = [each for area in state.areas.values() if (each := area.streams.get(resource)) and each.views]
            if outdated_count := sum(not is_fetched_after(state, stream, baseline) for stream in streams):
                time = format_timestamp(baseline.time.timestamp())
                reason = f"{resource}: not fetched since {time} for {_count_items(outdated_count, 'area')}"
                is_total = resource == "members" and outdated_count == len(streams)
                yield MissingInput(reason, self._format_command(), is_total=is_total)


def _count_items(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
