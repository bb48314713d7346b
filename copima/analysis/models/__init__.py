"""The modelled views. Each is a SQL file in this directory, which reads other views by their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.resources import files


@dataclass(frozen=True)
class Model:
    name: str
    # The columns that identify a row.
    key: str
    # An area's rows depend only on that area's rows of these views, so only changed areas are computed again.
    area_inputs: str = ""
    # A change to any row of these views can change any row.
    global_inputs: str = ""
    # By optional resource: a description of the data that is missing without it.
    optional_inputs: Mapping[str, str] = field(default_factory=dict)
    # False for an intermediate result, which only other models read.
    is_public: bool = True
    # By `reason` in the model NAME_gaps, which has a row for each affected area: the cause, for a warning.
    gap_causes: Mapping[str, str] = field(default_factory=dict)
    # A description of the rows that can be missing without a gap, unless an administrator has crawled the mirror.
    hidden_rows: str = ""

    @property
    def inputs(self) -> list[str]:
        return [*self.area_inputs.split(), *self.global_inputs.split()]

    def read_sql(self) -> str:
        return read_sql_file(self.name)


def read_sql_file(name: str) -> str:
    return files(__name__).joinpath(f"{name}.sql").read_text("utf-8")


_COMMIT_LINKS = {"merge_request_commits": "GitLab's own links from private addresses to users"}
_MODELS = (
    Model("signatures", "_area, name, address", "commits", is_public=False),
    Model(
        "signature_matches",
        "name, address",
        global_inputs="signatures users merge_request_commits",
        is_public=False,
    ),
    Model("bot_users", "id", global_inputs="users", is_public=False),
    Model(
        "text_references",
        "record_id, _area, type, is_outgoing, path, sigil, number",
        "notes merge_requests commits projects",
        is_public=False,
    ),
    Model(
        "contributors",
        "contributor_id",
        global_inputs="users signature_matches",
        optional_inputs=_COMMIT_LINKS,
    ),
    Model("commit_authors", "_area, commit_id", "commits", "signature_matches", _COMMIT_LINKS),
    Model(
        "timeline_events",
        "_area, thread_id, source, source_id, type",
        "issues merge_requests notes state_events label_events milestone_events",
        optional_inputs={
            "state_events": "who closed or reopened a thread",
            "label_events": "label changes",
            "milestone_events": "milestone changes",
        },
    ),
    Model(
        "merge_request_reviews",
        "_area, merge_request_id",
        "merge_requests timeline_events merge_request_files merge_request_commits commits",
        "bot_users",
        {
            "merge_request_files": "the sizes of merge requests that have no merge commit",
            "merge_request_commits": "commit counts",
        },
    ),
    Model(
        "cross_references",
        "source_id, source_area, type, target_id, target_area",
        global_inputs="text_references projects issues merge_requests pipelines state_events issue_links "
        "issue_children closing_merge_requests merge_request_commits",
        optional_inputs={
            "closing_merge_requests": "GitLab's own list of closing merge requests",
            "merge_request_commits": "all but the last commit of a merge request",
            "issue_links": "related and blocking issues",
        },
    ),
    Model(
        "deployment_metrics",
        "_area, deployment_id",
        "deployments environments commits merge_requests issues",
        optional_inputs={"deployments": "all rows", "environments": "production environments with other names"},
    ),
    Model("area_tree", "_area", global_inputs="groups projects users", is_public=False),
    Model("area_lineage", "_area, ancestor_id", global_inputs="area_tree", is_public=False),
    Model(
        "access_sources",
        "_area, source_area, is_invited",
        global_inputs="area_tree area_lineage shares",
        is_public=False,
    ),
    Model(
        "effective_access",
        "_area, user_id, access_level, member_id, sharing_area, invited_group, intermediate_group",
        global_inputs="area_tree area_lineage members shares",
        gap_causes={
            "ancestor": "an ancestor group is not in the mirror",
            "invited_group": "an invited group is not in the mirror",
            "namespace_owner": "the owner of a personal namespace is not in the mirror",
            "member_without_user": "a member has no user: the invitation is pending, or the user is hidden",
        },
        hidden_rows="the shares with groups that the account cannot read",
    ),
    Model("effective_access_gaps", "_area, reason, missing_id", global_inputs="area_tree access_sources members"),
)
MODELS = {model.name: model for model in _MODELS}
