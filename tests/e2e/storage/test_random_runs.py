"""A seeded, stateful property test: random runs, kills, server changes and restores, and lost or stale indexes.

RANDOM_RUN_SEEDS=100 pytest tests/e2e/storage/test_random_runs.py -m "" -n 2    runs 100 seeds of 30 steps each
"""

import json
import os
import random
import shutil
import signal
from collections import Counter
from functools import partial
from typing import NamedTuple

import pytest
from e2e.storage.support import DAY, HOUR, back_up_world
from fakes.oracle import get_expected_records, get_record_key
from fault_injection import kill_at_fsync
from harness import read_records

from copima.demo import ADMIN_TOKEN, GUEST_TOKEN, USER_TOKEN
from copima.storage.changes import read_changes
from copima.storage.coverage import get_coverage
from copima.storage.reader import open_mirror
from copima.storage.views import WATERMARK_MARGIN_SECONDS

STEP_COUNT = 30
CHECKED_RESOURCES = ("issues", "notes", "merge_requests", "labels", "pipelines", "jobs", "branches", "commits", "tree")
TOKENS = (USER_TOKEN, USER_TOKEN, USER_TOKEN, GUEST_TOKEN, ADMIN_TOKEN, "")
OPTIONS = (
    *((),) * 6,
    ("--only", "issues"),
    ("--without", "notes"),
    ("--since", "2020-01-01"),
    ("--since", "2200-01-01"),
    ("--commits-depth", "1"),
    ("--inherited-members",),
    ("--files",),
    ("--group-rollups",),
    ("--resume", "false"),
)


class ServerSnapshot(NamedTuple):
    taken_at: float
    # By account, and by area id, area creation time and resource: the keys that the account can read.
    keys: dict[str, dict[tuple[str, str, str], set]]


class RandomRuns:
    def __init__(self, shell, gitlab, seed):
        self.shell, self.gitlab, self.rng = shell, gitlab, random.Random(seed)
        self.snapshots, self.backup, self.history, self.commands = [], None, Counter(), []
        self.admin_account = str(gitlab.world.admin.number)
        self.exit_codes = Counter()
        for path in ("acme/app", "acme/sub/lib", "public/site", "secret/vault"):
            visibility = {"public": "public", "secret": "private"}.get(path.partition("/")[0], "internal")
            project = gitlab.world.ensure_project(path, visibility=visibility)
            for _ in range(3):
                self.add_records(project)
        gitlab.world.clock.advance_time(DAY)

    def add_records(self, project):
        world, rng = self.gitlab.world, self.rng
        world.add_row(
            "notes", world.add_row("issues", project, confidential=rng.random() < 0.3), internal=rng.random() < 0.3
        )
        world.add_row("jobs", world.add_row("pipelines", project))
        world.add_row("notes", world.add_row("merge_requests", project))
        world.add_row("labels", project)
        world.push_commit(project, rng.choice(["main", "main", "side"]))

    def change_server(self):
        world, rng = self.gitlab.world, self.rng
        project = rng.choice(world.get_rows("projects"))
        rows = [
            row for name in ("issues", "merge_requests", "notes", "labels", "pipelines") for row in world.get_rows(name)
        ]
        thread = rng.choice(world.get_rows("issues") or [world.add_row("issues", project)])
        changes = [
            *[lambda: self.add_records(project)] * 3,
            *[lambda: world.delete_row(rng.choice(rows))] * 4,
            lambda: world.update_row(thread, title=f"Title {rng.random()}"),
            lambda: world.add_row("notes", thread),
            lambda: world.force_push_branch(project, project["git"].default_branch),
            lambda: world.rename_area(
                rng.choice(world.get_rows("projects") + world.get_rows("groups")), f"p{rng.randrange(10**9)}"
            ),
            lambda: world.transfer_area(project, rng.choice(world.get_rows("groups"))),
            lambda: self.add_records(world.ensure_project(f"new/p{rng.randrange(10**9)}")),
            lambda: len(world.get_rows("projects")) > 4 and world.delete_row(project),
            lambda: setattr(self, "backup", back_up_world(world)),
            lambda: self.backup and setattr(self.gitlab, "world", back_up_world(self.backup)),
        ]
        rng.choice(changes)()
        world.clock.advance_time(rng.choice([HOUR, HOUR, 3 * HOUR, 4 * DAY]))

    def take_snapshot(self):
        world, keys = self.gitlab.world, {}
        for token in set(TOKENS):
            account = str(world.tokens[token].number) if token else "anonymous"
            keys[account] = {
                (area.id, area["createdAt"], resource): set(by_key)
                for path, files in get_expected_records(self.gitlab, token).items()
                if path and (area := world.find_area(path))
                for resource, by_key in files.items()
            }
        self.snapshots.append(ServerSnapshot(world.clock.get_time(), keys))
        world.clock.advance_time(60)

    def disturb_index(self):
        index, saved_index = self.shell.output_directory / ".copima", self.shell.working_directory / "saved-index"
        action = self.rng.choice(["lose", "save", "save", "restore", "restore"])
        source, target = (saved_index, index) if action == "restore" else (index, saved_index)
        if action == "lose":
            shutil.rmtree(index, ignore_errors=True)
        elif source.exists():
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(source, target)
        self.commands.append(f"{action} the index")

    def choose_command(self):
        rng, world = self.rng, self.gitlab.world
        command = rng.choice(["crawl", "crawl", "sync", "sync", "sync", "users", "resources", "repository"])
        group, project = (rng.choice(world.get_rows(name))["fullPath"] for name in ("groups", "projects"))
        scope = rng.choice([(), (), (), ("--group", group), ("--project", project), ("--exclude", project)])
        options = (*scope, *rng.choice(OPTIONS)) if command != "sync" or rng.random() < 0.2 else ()
        state_directory = ("--state-dir", "other-state") if rng.random() < 0.1 else ()
        return (command, *options, *state_directory, "--confirm-removals", "--anonymous"), rng.choice(TOKENS)

    def run_step(self, command):
        """Run `command`, and return True if it was killed."""
        (arguments, token), rng = command, self.rng
        kill = partial(kill_at_fsync, rng.randrange(1, 70)) if rng.random() < 0.3 else None
        self.commands.append((token, *arguments, kill and kill.args))
        result = self.shell.run_command(*arguments, GITLAB_TOKEN=token, setup_function=kill, expected_exit_code=None)
        is_expected_refusal = result.exit_code == 2 and "or the token cannot see it" in result.stderr
        assert result.exit_code in (0, 1, -signal.SIGKILL) or is_expected_refusal, result.stderr
        assert result.exit_code != 1 or "Incomplete" in result.stderr, result.stderr
        self.exit_codes[result.exit_code] += 1
        if result.exit_code in (0, 1):
            self.check_history()
            self.check_change_log()
        self.check_complete_streams()
        return result.exit_code == -signal.SIGKILL

    def check_history(self):
        """Assert that history is append-only, and that a `gone` record has been absent on the server since stored."""
        paths = self.shell.output_directory.rglob("history.jsonl*")
        history = Counter(json.dumps(entry) for path in paths for entry in read_records(path))
        assert not self.history - history
        for entry in map(json.loads, history - self.history):
            if entry["change"] == "gone" and entry["resource"] in CHECKED_RESOURCES:
                key, stream = (
                    get_record_key(entry["resource"], entry["record"]),
                    (entry["record"]["_area"], entry["resource"]),
                )
                presence = [
                    any(key in keys for name, keys in snapshot.keys[self.admin_account].items() if name[::2] == stream)
                    for snapshot in self.snapshots
                ]
                assert not all(presence[presence.index(True) :]), entry
        self.history = history

    def check_change_log(self):
        """Assert that replaying the change log yields the stored keys."""
        mirror, logged = open_mirror(self.shell.output_directory), Counter()
        keys_by_stream = {}
        for change_set in read_changes(mirror.root, mirror.state.header):
            keys = keys_by_stream.setdefault((change_set.area_id, change_set.resource), set())
            keys.update(key for key, _ in change_set.upserts)
            keys.difference_update(change_set.deletes)
        logged.update({stream: len(keys) for stream, keys in keys_by_stream.items()})
        stored = Counter(
            {
                (area.id, resource): len(read_records(mirror.root / area.get_file_name(resource)))
                for area, resource, _ in mirror.state.iterate_streams()
                if resource != "history"
            }
        )
        assert +logged == +stored

    def check_complete_streams(self):
        """Assert that a complete stream has all records readable since its last full refresh, and none older."""
        if not (self.shell.output_directory / "@state/state.ndjson").exists():
            return
        mirror = open_mirror(self.shell.output_directory)
        if mirror.pending_transaction:
            return
        for area, resource, stream in mirror.state.iterate_streams():
            coverage = get_coverage(mirror.state, area.id, resource) if resource in CHECKED_RESOURCES else None
            if not (area.id and coverage and coverage.status == "complete"):
                continue
            started_at = coverage.last_full_refresh + WATERMARK_MARGIN_SECONDS
            first = max(n for n, snapshot in enumerate(self.snapshots) if snapshot.taken_at <= started_at)
            name, snapshots = (area.id, area.created_at, resource), self.snapshots[first:]
            accounts = {mirror.state.get_context(view).account for view in stream.views}
            required = set.intersection(*(s.keys[account].get(name, set()) for s in snapshots for account in accounts))
            allowed = set.union(*(snapshot.keys[self.admin_account].get(name, set()) for snapshot in snapshots))
            path = mirror.root / area.get_file_name(resource)
            stored = {get_record_key(resource, record) for record in read_records(path)}
            assert required <= stored <= allowed, (area.path, resource, required - stored, stored - allowed)

    def run_steps(self, step_count):
        command = None
        for _ in range(step_count):
            for _ in range(self.rng.choice([0, 1, 3])):
                self.change_server()
            self.take_snapshot()
            if self.rng.random() < 0.25:
                self.disturb_index()
            command = command or self.choose_command()
            if not self.run_step(command) or self.rng.random() < 0.4:
                command = None


SLOW_SEEDS = range(2, int(os.environ.get("RANDOM_RUN_SEEDS", "2")) + 1)


@pytest.mark.parametrize(
    ("seed", "step_count"), [(1, 10), *(pytest.param(seed, STEP_COUNT, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
)
def test_mirror_keeps_its_invariants_under_random_runs(shell, gitlab, seed, step_count):
    runs = RandomRuns(shell, gitlab, seed)
    try:
        runs.run_steps(step_count)
    finally:
        print(*runs.commands, sep="\n")
    assert runs.exit_codes[0]
