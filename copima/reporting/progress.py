"""Measures a crawl's progress, at a cost that does not grow with the number of tasks."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from copima.core.frontier import Workload
from copima.core.session import CrawlSession
from copima.gitlab.resources import RESOURCES
from copima.steps.workflow import LIST_PHASE, PER_PARENT_PHASE, UNLISTED_USERS_PHASE

RATE_WINDOW_SECONDS, WARM_UP_SECONDS = 120, 3


class MovingRate:
    """The recent growth of a total, per second."""

    def __init__(self, window_seconds: float = RATE_WINDOW_SECONDS) -> None:
        self._window_seconds = window_seconds
        self._samples: deque[tuple[float, float]] = deque()

    def add_sample(self, total: float, warm_up_seconds: float = 0) -> float:
        """Return the rate, or 0 until the samples span `warm_up_seconds`."""
        now, samples = time.monotonic(), self._samples
        samples.append((now, total))
        while len(samples) > 2 and samples[1][0] < now - self._window_seconds:
            samples.popleft()
        span = now - samples[0][0]
        return (total - samples[0][1]) / span if span > warm_up_seconds else 0


class ProgressTotals(Struct):
    """The work of all runs of a crawl. It is stored in the frontier."""

    record_counts: dict[str, int] = field(default_factory=dict)
    finished_costs: dict[str, int] = field(default_factory=dict)
    task_count: int = 0


class ProgressTracker:
    """Tracks progress. Its metrics contain the names of resources and steps, and no data from GitLab."""

    def __init__(self, session: CrawlSession, steps: Sequence[str], resources: frozenset[str]) -> None:
        self.session, self._steps = session, steps
        self._earlier = self._totals = session.frontier.load_value(ProgressTotals) or ProgressTotals()
        self._last_phases = {"users": UNLISTED_USERS_PHASE}
        self._last_phases |= {
            RESOURCES[name].step: PER_PARENT_PHASE for name in resources if RESOURCES[name].is_per_parent
        }
        self._workloads: dict[str, Workload] = defaultdict(Workload)
        self._finished_costs: Counter[str] = Counter()
        # By step: the resource with the most recent work. The last entry has the most of all.
        self._active_resources: dict[str, str] = {}
        self._cost_rate = MovingRate()
        self._seconds_left: int | None = None

    def measure_workloads(self) -> None:
        """Measure the workload of each resource. Call this only while the session is open."""
        session, workloads = self.session, defaultdict[str, Workload](Workload)
        for step, cost in self._earlier.finished_costs.items():
            workloads[step].finished_cost = cost
        for resource, workload in session.frontier.workloads.items():
            workloads[RESOURCES[resource].step] += workload
        finished_costs = Counter({name: each.finished_cost for name, each in session.frontier.workloads.items()})
        for resource, _ in reversed((finished_costs - self._finished_costs).most_common()):
            self._active_resources.pop(RESOURCES[resource].step, None)
            self._active_resources[RESOURCES[resource].step] = resource
        self._workloads, self._finished_costs, self._seconds_left = workloads, finished_costs, None
        total = sum(workloads.values(), Workload())
        if session.has_reached_phase(LIST_PHASE) and total.task_count and not total.probe_count:
            rate = self._cost_rate.add_sample(total.finished_cost, WARM_UP_SECONDS)
            self._seconds_left = round(total.remaining_cost / rate) if rate > 0 else None
        costs = {step: each.finished_cost for step, each in workloads.items()}
        totals = ProgressTotals(
            dict(self._count_records()), costs, self._earlier.task_count + session.finished_task_count
        )
        if totals != self._totals and not session.is_finished:
            session.frontier.save_value(totals)
            self._totals = totals

    def _count_records(self) -> Counter[str]:
        return Counter(self._earlier.record_counts) + self.session.record_counts

    def get_figures(self) -> dict[str, Any]:
        """Return the crawl's part of progress.yaml. This also works after the session is closed."""
        session, record_counts = self.session, self._count_records()
        steps = {step: self._describe_step(step, record_counts) for step in self._steps}
        running = [step for step in self._steps if steps[step]["state"] == "running"]
        step = next((step for step in (*reversed(self._active_resources), *running) if step in running), None)
        open_count = 0 if session.is_finished else sum(workload.task_count for workload in self._workloads.values())
        return {
            "pass": session.state.info.number,
            "resumed": session.is_resumed,
            "step": step,
            "phase": None if session.is_finished else session.state.phase or None,
            "resource": steps[step]["resource"] if step else None,
            "percent": 100 if session.is_finished else self._get_percent([s for s in self._steps if s != "areas"]),
            "secondsLeft": 0 if session.is_finished else self._seconds_left,
            "records": record_counts.total(),
            "tasks": {"done": self._earlier.task_count + session.finished_task_count, "open": open_count},
            "steps": steps,
            "resources": {name: record_counts[name] for name in RESOURCES if name in record_counts},
        }

    def _describe_step(self, step: str, record_counts: Counter[str]) -> dict[str, Any]:
        state = self._get_state(step)
        return {
            "state": state,
            "resource": self._active_resources.get(step) if state == "running" else None,
            "percent": 100 if state == "done" else self._get_percent([step]) if step != "areas" else None,
            "records": sum(count for name, count in record_counts.items() if RESOURCES[name].step == step),
        }

    def _get_state(self, step: str) -> str:
        session = self.session
        if session.is_finished:
            return "done"
        current_step = next(
            (phase.step for phase in session.workflow.phases if phase.name == session.state.phase), "areas"
        )
        if "areas" in (step, current_step):
            return "done" if current_step != "areas" else "running" if step == "areas" else "waiting"
        if self._workloads[step].task_count:
            return "running"
        return "done" if session.has_reached_phase(self._last_phases.get(step, LIST_PHASE)) else "waiting"

    def _get_percent(self, steps: list[str]) -> int | None:
        """Return the percentage of work done, or None until the server's counts have determined the total."""
        workload = sum((self._workloads[step] for step in steps), Workload())
        total_cost = workload.finished_cost + workload.remaining_cost
        if not self.session.has_reached_phase(LIST_PHASE) or not total_cost or workload.probe_count:
            return None
        return min(99, 100 * workload.finished_cost // total_cost)
