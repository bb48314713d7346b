import pytest

from copima.core.frontier import Frontier, FrontierPosition
from copima.core.tasks import ResponseBatch, SchedulingInfo, StagedValue
from copima.core.transports import LocalTask
from copima.exceptions import UsageError
from copima.streams import StreamKey


class NamedTask(LocalTask, frozen=True):
    name: str

    @property
    def stream(self):
        return StreamKey("", "issues")


@pytest.fixture
def open_frontier(tmp_path):
    """A function that closes and reopens the frontier, as the next process does."""
    opened = []

    def reopen_frontier(tasks=()):
        if opened:
            opened.pop().close()
        opened.append(frontier := Frontier(tmp_path, "test"))
        frontier.set_task_types([NamedTask])
        frontier.save_checkpoint(FrontierPosition(0), tasks)
        return frontier

    yield reopen_frontier
    opened.pop().close()


def list_ready_names(frontier):
    return [task.name for task in frontier.peek_tasks("local", "", 100)]


def finish_first_task(frontier, **results):
    frontier.lease_tasks(tasks := frontier.peek_tasks("local", "", 1))
    frontier.acknowledge_batches([ResponseBatch(tasks, **results)], FrontierPosition(1))


def test_tasks_are_ordered_by_priority_and_then_by_age(open_frontier):
    frontier = open_frontier([NamedTask("a"), NamedTask("b", scheduling=SchedulingInfo(priority=5)), NamedTask("c")])
    assert list_ready_names(frontier) == ["b", "a", "c"]


def test_leased_task_is_ready_again_after_a_restart(open_frontier):
    frontier = open_frontier([NamedTask("a"), NamedTask("b")])
    frontier.lease_tasks(frontier.peek_tasks("local", "", 1))
    assert list_ready_names(frontier) == ["b"]
    frontier.save_value(FrontierPosition(0))
    assert list_ready_names(open_frontier()) == ["a", "b"]


def test_acknowledgement_replaces_a_task_with_its_follow_ups_and_staged_values(open_frontier):
    staged_values = [StagedValue("namespace", "kind", "key", "value")]
    finish_first_task(open_frontier([NamedTask("a")]), next_tasks=[NamedTask("b")], staged_values=staged_values)
    frontier = open_frontier()
    assert (list_ready_names(frontier), frontier.task_count) == (["b"], 1)
    assert frontier.staging.get_values("namespace", "kind") == {"key": "value"}


def test_waiting_task_is_ready_only_after_all_follow_ups_with_its_barrier(open_frontier):
    member, waiting = SchedulingInfo(barrier="x"), SchedulingInfo(barrier="x", waits_for_barrier=True)
    frontier = open_frontier([NamedTask("last", scheduling=waiting), NamedTask("a", scheduling=member)])
    finish_first_task(frontier, next_tasks=[NamedTask("b", scheduling=member)])
    assert list_ready_names(frontier) == ["b"]
    finish_first_task(frontier)
    assert list_ready_names(frontier) == ["last"]


def test_retry_group_is_offered_apart_from_other_tasks(open_frontier):
    frontier = open_frontier([NamedTask("a"), NamedTask("b").copy_for_retry("group")])
    assert list_ready_names(frontier) == ["a"]
    assert len(frontier.list_batch_keys("local")) == 2


def test_second_frontier_on_the_same_job_is_refused(open_frontier, tmp_path):
    open_frontier()
    with pytest.raises(UsageError, match="Another copima process"):
        Frontier(tmp_path, "test")
