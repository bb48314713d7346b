"""The portal's GraphQL queries to GitLab, restricted to the fields and arguments that the server supports."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from copima.gitlab.capabilities import ServerCapabilities, is_validation_error
from copima.gitlab.graphql.builder import BACKWARD_PAGE_INFO, COUNT, FORWARD_PAGE_INFO, create_page_arguments
from copima.gitlab.graphql.complexity import EMPTY_FRAGMENT, Fragment, join_fragments, select_field
from copima.gitlab.graphql.tasks import PagePosition
from copima.gitlab.http import GRAPHQL_PATH, ApiRequest, ApiResponse, get_error_messages
from copima.portal import innersource_metadata
from copima.portal.context import SearchContext

# markedForDeletion (18.1) also covers the projects in a group that is scheduled for deletion.
LIST_FIELDS = "id fullPath visibility archived markedForDeletion markedForDeletionOn"
DETAIL_FIELDS = (
    "id name path fullPath description visibility webUrl createdAt lastActivityAt topics "
    "starCount forksCount openIssuesCount"
)
MAX_RESPONSE_BYTES = 32 * 1024 * 1024


class ProjectQueries:
    def __init__(self, context: SearchContext, capabilities: ServerCapabilities) -> None:
        self.capabilities = capabilities
        self.only_memberships = False
        self._context = context

    async def fetch_project_page(self, topic: str, position: PagePosition, page_size: int) -> ApiResponse:
        """Fetch projects by one topic, because a query with several topics matches only projects with all of them."""

        def build_selection() -> Fragment:
            nodes = select_field("ProjectConnection", "nodes", self._select_scalars("Project", LIST_FIELDS))
            arguments = {"topics": "$topics", "sort": '"id_asc"'} | create_page_arguments(position, page_size)
            arguments |= {"membership": "true"} if self.only_memberships else {}
            page_info = [BACKWARD_PAGE_INFO, COUNT] if position.is_backward else [FORWARD_PAGE_INFO]
            return self._select_projects(join_fragments([nodes, *page_info]), arguments)

        return await self._send_query("$topics:[String!]", build_selection, {"topics": [topic]}, True)

    async def fetch_details(
        self, project_ids: Sequence[str], *, use_extended_retries: bool, with_git_data: bool = True
    ) -> ApiResponse:
        def build_selection() -> Fragment:
            git_data = self._select_git_data() if with_git_data else EMPTY_FRAGMENT
            fields = join_fragments([self._select_scalars("Project", DETAIL_FIELDS), git_data])
            arguments = {"ids": "$ids", "first": str(len(project_ids))}
            return self._select_projects(select_field("ProjectConnection", "nodes", fields), arguments)

        return await self._send_query("$ids:[ID!]", build_selection, {"ids": project_ids}, use_extended_retries)

    async def fetch_area(self, area_type: str, path: str) -> ApiResponse:
        selection = select_field("Query", area_type, Fragment("fullPath", 1), {"fullPath": "$path"})
        return await self._send_query("$path:ID!", lambda: selection, {"path": path}, True)

    async def _send_query(
        self,
        variable_definitions: str,
        build_selection: Callable[[], Fragment],
        variables: dict[str, Any],
        use_extended_retries: bool,
    ) -> ApiResponse:
        """Send the query, and rebuild it for as long as validation errors reveal new unsupported features."""
        while True:
            revision, selection = self.capabilities.revision, build_selection()
            query = f"query({variable_definitions}){{{selection.text}}}"
            body = {"query": query, "variables": variables}
            request = ApiRequest(GRAPHQL_PATH, body, use_extended_retries, max_bytes=MAX_RESPONSE_BYTES)
            response = await self._context.send_request(request)
            validation_errors = list(filter(is_validation_error, get_error_messages(response.data)))
            self.capabilities.update_from_errors(validation_errors, query, selection.complexity)
            if not validation_errors or self.capabilities.revision == revision:
                return response

    def _select_projects(self, selection: Fragment, arguments: Mapping[str, str]) -> Fragment:
        # Recent releases omit archived projects by default, even when selected by id. Older ones lack the argument.
        optional_arguments = self.capabilities.filter_arguments("projects", {"archived": "INCLUDE"})
        return select_field("Query", "projects", selection, {**arguments, **optional_arguments})

    def _select_git_data(self) -> Fragment:
        """Select the fields that GitLab reads from the Git repository. The avatar can be one of them."""
        content = select_field(
            "RepositoryBlobConnection", "nodes", self._select_scalars("RepositoryBlob", "size rawTextBlob")
        )
        file_names = select_field("BlobConnection", "nodes", self._select_scalars("Blob", "name"))
        tree_fields = [
            self._select_object("Tree", "blobs", join_fragments([file_names, self._select_page_info("hasNextPage")])),
            self._select_object("Tree", "lastCommit", self._select_scalars("Commit", "authoredDate committedDate")),
        ]
        blob_arguments = {"paths": f'["{innersource_metadata.FILE_NAME}"]', "first": "1"}
        repository_fields = [
            self._select_scalars("Repository", "rootRef empty"),
            self._select_object("Repository", "blobs", content, blob_arguments),
            self._select_object("Repository", "tree", join_fragments(tree_fields)),
        ]
        return join_fragments(
            [
                self._select_scalars("Project", "avatarUrl"),
                self._select_object("Project", "group", self._select_scalars("Group", "avatarUrl")),
                self._select_object("Project", "languages", self._select_scalars("RepositoryLanguage", "name share")),
                self._select_object("Project", "repository", join_fragments(repository_fields)),
            ]
        )

    def _select_page_info(self, field_names: str) -> Fragment:
        return select_field("Connection", "pageInfo", self._select_scalars("PageInfo", field_names))

    def _select_scalars(self, type_name: str, field_names: str) -> Fragment:
        supported_names = (name for name in field_names.split() if self.capabilities.has_field(type_name, name))
        return join_fragments(select_field(type_name, name) for name in supported_names)

    def _select_object(
        self, type_name: str, field_name: str, selection: Fragment, arguments: Mapping[str, str] | None = None
    ) -> Fragment:
        if not selection.text or not self.capabilities.has_field(type_name, field_name):
            return EMPTY_FRAGMENT
        return select_field(type_name, field_name, selection, arguments)
