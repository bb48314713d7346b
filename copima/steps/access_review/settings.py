"""Fetches the resources that have one record for each area, with the area's id as its key."""

from copima.core.tasks import ResponseBatch, Task
from copima.gitlab.graphql.batching import GraphQLHandler
from copima.gitlab.graphql.builder import Nesting, QueryBuilder
from copima.gitlab.graphql.complexity import Fragment
from copima.gitlab.graphql.response import TaskResponse
from copima.gitlab.graphql.tasks import GraphQLTask, ListReference
from copima.gitlab.http import ApiResponse
from copima.gitlab.resources import RESOURCES
from copima.gitlab.resources.sources import get_source_name
from copima.gitlab.resources.types import Connection
from copima.gitlab.rest import RestListHandler, RestPageTask
from copima.records import get_numeric_id
from copima.steps.targets import StreamTarget


class FetchSettings(GraphQLTask, frozen=True):
    """Fetch fields of the area itself."""


class FetchRestSettings(RestPageTask, frozen=True):
    """Fetch an object that has no id."""


def create_settings_task(target: StreamTarget) -> Task:
    resource, area = RESOURCES[target.resource], target.area
    source_name = get_source_name(resource, resource.sources[0])
    if isinstance(resource.sources[0], Connection):
        return FetchSettings(ListReference(source_name, area.id, area.path))
    return FetchRestSettings(source_name, area.id)


class SettingsHandler(GraphQLHandler[FetchSettings]):
    def __init__(self, builder: QueryBuilder) -> None:
        self._builder = builder

    def get_anchor(self, task: FetchSettings) -> str:
        return task.target.source.area_type

    def build_selection(self, task: FetchSettings, alias: str, page_size: int, nesting: Nesting) -> Fragment:
        fields = self._builder.get_row_builder(task.target).select_row(task.target.source.connection.selection, nesting)
        return Fragment(f"{alias}:id {fields.text}", fields.complexity + 1)

    def parse_response(self, task: FetchSettings, response: TaskResponse, batch: ResponseBatch) -> None:
        fields = {name: response.owner.get_child(name) for name in self._builder.get_fields(task.target)}
        if error := next(filter(None, (node.first_error for node in fields.values())), None):
            raise error
        if response.owner.value is None:
            batch.add_gap(task, "denied", "not visible to this account")
        else:
            record = {name: node.value for name, node in fields.items()}
            batch.add_record(task.stream, record | {"_area": task.target.area_id})


class RestSettingsHandler(RestListHandler[FetchRestSettings]):
    def parse_response(self, task: FetchRestSettings, response: ApiResponse, batch: ResponseBatch) -> None:
        if response.status == 200 and isinstance(response.data, dict):
            response.data["id"] = int(get_numeric_id(task.area_id))
        super().parse_response(task, response, batch)
