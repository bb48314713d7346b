"""Measures a tool's server CPU time, and the latency for another user of that server during the run."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import httpx

BYSTANDER_INTERVAL_SECONDS = 1


@dataclass
class ServerLoad:
    # The latencies of a second client that sends one cheap request about once a second.
    bystander_seconds: list[float] = field(default_factory=list)
    # Without the bystander's share. It is 0 if the server does not report it.
    cpu_seconds: float = 0


def fetch_cpu_seconds(client: httpx.Client) -> float:
    with suppress(ValueError):
        return float(client.get("/-/stats").json().get("cpu ms", 0)) / 1000
    return 0


def measure_latency(client: httpx.Client) -> float:
    start_time = time.monotonic()
    client.get("/api/v4/version").raise_for_status()
    return time.monotonic() - start_time


@contextmanager
def measure_server_load(url: str, token: str) -> Iterator[ServerLoad]:
    """Measure the server's load during the block. The yielded result is complete once the block has ended."""
    load, stop_event = ServerLoad(), threading.Event()

    def run_bystander() -> None:
        while not stop_event.wait(BYSTANDER_INTERVAL_SECONDS):
            load.bystander_seconds.append(measure_latency(client))

    with httpx.Client(base_url=url, headers={"PRIVATE-TOKEN": token}, timeout=120) as client:
        initial_seconds = fetch_cpu_seconds(client)
        load.bystander_seconds.append(measure_latency(client))
        request_seconds = fetch_cpu_seconds(client) - initial_seconds
        with ThreadPoolExecutor(1) as executor:
            bystander = executor.submit(run_bystander)
            try:
                yield load
            finally:
                stop_event.set()
        bystander.result()
        load.cpu_seconds = fetch_cpu_seconds(client) - initial_seconds - request_seconds * len(load.bystander_seconds)
