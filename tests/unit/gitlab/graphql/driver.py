"""Runs GraphQL tasks to completion against the fake GitLab, in this process and without a socket."""

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from copima.core.frontier import Frontier, FrontierPosition
from copima.core.tasks import ResponseBatch
from copima.demo.http import FakeRequest
from copima.demo.permissions import Viewer
from copima.gitlab.capabilities import ServerCapabilities
from copima.gitlab.graphql.batch_size import AdaptiveBatchSize
from copima.gitlab.graphql.builder import QueryBuilder
from copima.gitlab.graphql.handlers import ListServices
from copima.gitlab.graphql.pagination import Paginator
from copima.gitlab.graphql.transport import GraphQLTransport
from copima.gitlab.http import parse_response


def create_services(complexity_limit=250, crawl_start=0):
    capabilities = ServerCapabilities(complexity_limit)
    return ListServices(QueryBuilder(capabilities), Paginator(capabilities, crawl_start), AdaptiveBatchSize())


def send_request(gitlab, request):
    call = FakeRequest("POST", request.path, {}, {}, orjson.dumps(request.body), "", gitlab.world, gitlab.settings)
    call.viewer = Viewer(gitlab.world.user)
    reply = gitlab.build_response(call)
    gitlab.request_log.append(call)
    return parse_response(request, reply.status, orjson.dumps(reply.body), {}, 0.1)


def run_tasks(gitlab, tasks):
    """Return the records by resource, and the gaps."""
    transport, records, gaps = (
        GraphQLTransport(create_services(crawl_start=gitlab.world.clock.get_time()), {}, 1, 60),
        {},
        [],
    )
    with TemporaryDirectory() as directory, closing(Frontier(Path(directory), "test")) as frontier:
        frontier.set_task_types(transport.task_types)
        frontier.save_checkpoint(FrontierPosition(0), tasks)
        while frontier.task_count:
            batch = transport.create_batch(frontier)
            frontier.lease_tasks(batch.tasks)
            result: ResponseBatch = transport.parse_response(batch, send_request(gitlab, batch.request))
            frontier.acknowledge_batches([result], FrontierPosition(0))
            transport.release_batch(batch.tasks[0])
            for record_batch in result.record_batches:
                records.setdefault(record_batch.resource, []).extend(record_batch.records)
            gaps += result.gaps
    return records, gaps
