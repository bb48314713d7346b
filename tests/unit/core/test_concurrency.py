"""The controller against a simulated server, whose cores are shared equally by the requests that have a thread."""

import random
from dataclasses import dataclass, field
from statistics import mean, median

import pytest

from copima.core.concurrency import ConcurrencyController, Constraint, Timing

TICK_SECONDS, PROBE_SECONDS, QUERY_SECONDS, THREADS_PER_CORE = 0.01, 0.05, 3, 4


@dataclass(eq=False)
class Job:
    client: Client | None
    remaining_seconds: float
    sent_at: float
    is_probe: bool = False
    started_at: float | None = None


@dataclass(eq=False)
class Client:
    controller: ConcurrencyController
    active_count: int = 0
    is_probing: bool = False
    probe_count: int = 0
    limits: list[int] = field(default_factory=list)


@dataclass
class Simulation:
    cores: int
    network_seconds: float = 0
    has_runtime_header: bool = True
    # Queries, unlike probes, also share this many database connections.
    database_capacity: int = 1000
    # The share of the probes that meet a pause of the server, such as a garbage collection.
    pause_probability: float = 0
    other_query_count: int = 0
    now: float = 0
    clients: list[Client] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    rng: random.Random = field(default_factory=lambda: random.Random(1))

    def add_client(self, maximum=64):
        idle_timing = self.create_timing(PROBE_SECONDS * self.get_slowdown(), 0)
        self.clients.append(Client(ConcurrencyController(maximum, idle_timing, self.now)))
        return self.clients[-1]

    def get_slowdown(self):
        return max(1, (len(self.jobs) + 1) / self.cores)

    def create_timing(self, runtime, wait_seconds):
        return Timing(self.network_seconds + wait_seconds + runtime, runtime if self.has_runtime_header else None)

    def run_for(self, seconds):
        """Return the median slowdown that another user's request would have had."""
        slowdowns = []
        for client in self.clients:
            client.limits.clear()
        for _ in range(round(seconds / TICK_SECONDS)):
            self._send_requests()
            self._advance_jobs()
            slowdowns.append(self.get_slowdown())
        return median(slowdowns)

    def _send_requests(self):
        for _ in range(self.other_query_count - sum(job.client is None for job in self.jobs)):
            self.jobs.append(Job(None, QUERY_SECONDS, self.now))
        for client in self.clients:
            client.limits.append(client.controller.limit)
            while client.active_count < client.controller.limit:
                client.active_count += 1
                self.jobs.append(Job(client, QUERY_SECONDS * self.rng.uniform(0.5, 1.5), self.now))
            if not client.is_probing and client.controller.is_probe_due(client.active_count, self.now):
                client.is_probing, client.probe_count = True, client.probe_count + 1
                pause_seconds = 0.5 * (self.rng.random() < self.pause_probability)
                self.jobs.append(Job(client, PROBE_SECONDS + pause_seconds, self.now, is_probe=True))

    def _advance_jobs(self):
        running = self.jobs[: self.cores * THREADS_PER_CORE]
        speed = min(1, self.cores / max(1, len(running)))
        query_speed = min(speed, self.database_capacity / max(1, sum(not job.is_probe for job in running)))
        for job in running:
            job.started_at = self.now if job.started_at is None else job.started_at
            job.remaining_seconds -= TICK_SECONDS * (speed if job.is_probe else query_speed)
        self.now += TICK_SECONDS
        for job in (each for each in running if each.remaining_seconds < 1e-9):
            self.jobs.remove(job)
            if (client := job.client) and job.is_probe:
                client.is_probing = False
                timing = self.create_timing(self.now - job.started_at, job.started_at - job.sent_at)
                client.controller.record_probe(timing, client.active_count, self.now)
            elif client:
                client.active_count -= 1
                client.controller.record_response(1, job.sent_at, self.now)


@pytest.mark.parametrize("cores", [1, 2, 4, 16])
@pytest.mark.parametrize(("network_seconds", "has_runtime_header"), [(0, True), (0.1, True), (0, False)])
def test_limit_converges_to_number_of_cores(cores, network_seconds, has_runtime_header):
    simulation = Simulation(cores, network_seconds, has_runtime_header)
    client = simulation.add_client()
    simulation.run_for(10)
    assert simulation.run_for(40) <= 2
    assert cores <= mean(client.limits) <= 1.6 * cores + 0.5
    assert client.controller.get_constraint(client.active_count) == Constraint.SERVER_LOAD


def test_limit_reaches_maximum_of_idle_server_within_seconds_and_few_probes():
    simulation = Simulation(cores=64)
    client = simulation.add_client(maximum=16)
    simulation.run_for(2)
    assert client.controller.limit == 16
    simulation.run_for(60)
    assert set(client.limits) == {16}
    assert client.probe_count <= 16
    assert client.controller.get_constraint(16) == Constraint.MAXIMUM
    assert client.controller.get_constraint(3) == Constraint.CLIENT


def test_limit_falls_while_other_clients_need_server_and_recovers_afterwards():
    simulation = Simulation(cores=16)
    client = simulation.add_client(maximum=16)
    simulation.run_for(10)
    simulation.other_query_count = 24
    simulation.run_for(40)
    assert client.controller.limit <= 2
    simulation.other_query_count = 0
    simulation.run_for(80)
    assert client.controller.limit == 16


@pytest.mark.parametrize(("cores", "shard_count"), [(4, 2), (4, 4), (16, 3)])
@pytest.mark.parametrize(("start_interval", "max_slowdown"), [(0, 1.75), (5, 2.5)])
def test_shards_share_server_over_slow_link(cores, shard_count, start_interval, max_slowdown):
    """A shard that starts later measures its idle timing on a server that the others already use."""
    simulation = Simulation(cores, network_seconds=0.1)
    for _ in range(shard_count):
        simulation.add_client(maximum=16)
        if start_interval:
            simulation.run_for(start_interval)
    simulation.run_for(30)
    assert simulation.run_for(40) <= max_slowdown
    assert sum(mean(client.limits) for client in simulation.clients) >= cores


def test_occasional_slow_probe_does_not_reduce_limit():
    simulation = Simulation(cores=32, pause_probability=0.15)
    client = simulation.add_client(maximum=16)
    simulation.run_for(100)
    assert mean(client.limits) > 15


def test_limit_falls_to_bottleneck_that_probe_does_not_pass_and_rises_when_that_is_gone():
    simulation = Simulation(cores=64, database_capacity=4)
    client = simulation.add_client(maximum=16)
    simulation.run_for(300)
    simulation.run_for(200)
    assert median(client.limits) == 4
    assert client.controller.get_constraint(8) == Constraint.THROUGHPUT
    simulation.database_capacity = 1000
    simulation.run_for(600)
    assert max(client.limits) == 16


def test_throughput_trials_cost_little_on_server_that_scales():
    simulation = Simulation(cores=64)
    client = simulation.add_client(maximum=16)
    simulation.run_for(800)
    assert mean(client.limits) > 15


def test_maximum_of_one_sends_no_probe():
    simulation = Simulation(cores=4)
    client = simulation.add_client(maximum=1)
    simulation.run_for(20)
    assert (client.probe_count, set(client.limits)) == (0, {1})


def test_service_time_excludes_network_and_contention():
    controller = ConcurrencyController(16, Timing(0.15, 0.05), now=0)
    for _ in range(3):
        controller.record_probe(Timing(0.21, 0.11), active_count=2, now=1)
    assert controller.estimate_service_seconds(Timing(latency=15, runtime=12)) == pytest.approx(6)
