"""Periodic execution of `sync`. Each run is a child process, because Twisted's reactor cannot be restarted."""

import multiprocessing
import re
import signal
import sys
import time
from dataclasses import replace

from copima.cli.terminal import print_message
from copima.config.load import Config
from copima.config.secrets import read_secret
from copima.exceptions import INTERRUPTED, USAGE, UsageError
from copima.utils.durations import SECONDS_PER_DAY

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": SECONDS_PER_DAY}


def parse_duration(text: str, flag: str = "--every") -> float:
    """Parse the value of `flag` into seconds."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(s|sec|second|m|min|minute|h|hr|hour|d|day)s?", text.strip().lower())
    if not match or not float(match[1]):
        raise UsageError(f"{flag}: {text!r} is not a duration. Pass a number and a unit, such as 90s, 15m, 2h or 1d.")
    return float(match[1]) * SECONDS_PER_UNIT[match[2][0]]


def run_sync(config: Config) -> None:
    from copima.runner import run_in_new_process
    from copima.spiders.mirroring import MirroringSpider

    sys.exit(run_in_new_process(MirroringSpider, config, name="crawl", mode="sync"))


def run_sync_periodically(interval_seconds: float, config: Config) -> int:
    """Sync until interrupted, and return the exit code. Only a usage error of the first run ends the loop."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A pipe, as in --token-file <(command), can be read only once.
    has_reloadable_token = config.options.token_file is not None and config.options.token_file.is_file()
    is_first_run = True
    while True:
        started_at = time.monotonic()
        if has_reloadable_token:
            config = _reload_token(config)
        child = multiprocessing.get_context("spawn").Process(target=run_sync, args=(config,))
        child.start()
        try:
            child.join()
            if child.exitcode == INTERRUPTED or (is_first_run and child.exitcode == USAGE):
                return child.exitcode
            is_first_run = False
            time.sleep(max(0, started_at + interval_seconds - time.monotonic()))
        except KeyboardInterrupt:
            child.terminate()
            child.join()
            return INTERRUPTED


def _reload_token(config: Config) -> Config:
    """Return `config` with the current content of --token-file, which may have been rotated."""
    assert config.options.token_file
    try:
        return replace(config, options=replace(config.options, token=read_secret(config.options.token_file)))
    except ValueError as error:  # the rotation may be in progress
        print_message(f"Warning: --token-file {error}. This sync uses the previous token.", err=True)
        return config
