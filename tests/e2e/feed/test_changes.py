import json
import os
import re
import shutil
from collections import Counter

import pytest
from e2e.storage.support import DAY, read_files
from e2e.storage.test_random_runs import RandomRuns
from fakes.oracle import get_record_key
from harness import edit_state, find_record_files, read_records
from msgspec.structs import replace

from copima.storage.feed import ChangeFeed, FeedCursor, encode_change
from copima.storage.state import StoredGap


def read_stored_records(output):
    """Return the records in the files, by resource, area and key. The last line of a key is its current version."""
    records = {}
    for path in find_record_files(output):
        is_area_list = path.stem in ("groups", "projects")
        is_rollup = path.stem in ("issues", "merge_requests") and (path.parent / "groups.jsonl").exists()
        for record in read_records(path) if not is_rollup and (not is_area_list or path.parent == output) else ():
            area_id = record["id"] if is_area_list else record.get("_area")
            records[path.stem, area_id, str(get_record_key(path.stem, record))] = record
    return records


def apply_changes(records, changes):
    records = dict(records)
    for change in changes:
        identity = change["resource"], change["_area"], change["key"]
        if change["operation"] == "upsert":
            records[identity] = change["record"]
        else:
            records.pop(identity, None)
    return records


def run_changes(shell, *arguments):
    return [json.loads(line) for line in shell.run_command("changes", *arguments).stdout.splitlines()]


def test_changes_and_summary_report_what_each_sync_changed(shell, tiny_gitlab):
    world, output = tiny_gitlab.world, shell.output_directory
    world.clock.advance_time(DAY)
    first_summary = shell.run_command("crawl").stderr
    files, first_changes = read_files(output), run_changes(shell)
    assert read_files(output) == files
    before = apply_changes({}, first_changes)
    assert before == read_stored_records(output)
    assert f"Changes: {len(before):,} added, 0 updated, 0 deleted." in first_summary
    cursor = "--after", first_changes[-1]["sequence"], "--run", first_changes[-1]["run"]

    assert "Changes: 0 added, 0 updated, 0 deleted." in shell.run_command("sync").stderr
    assert run_changes(shell, *cursor) == []

    removed, moved, edited = world.get_rows("projects")[:3]
    world.delete_row(removed)
    world.rename_area(moved, "renamed")
    world.add_row("issues", edited, title="Line break")
    summary = shell.run_command("sync", "--confirm-removals").stderr
    changes = run_changes(shell, *cursor)
    after = apply_changes(before, changes)
    assert after == read_stored_records(output) == apply_changes({}, run_changes(shell))
    kinds = {(False, True): "added", (True, True): "updated", (True, False): "deleted"}
    counts = Counter(kinds[key in before, key in after] for key in before | after if before.get(key) != after.get(key))
    assert "Changes: {added:,} added, {updated:,} updated, {deleted:,} deleted.".format(**counts) in summary
    assert re.search(r"projects +\d+ +\d+ +1\n", summary)
    assert run_changes(shell, *cursor, "--only", "Issues") == [each for each in changes if each["resource"] == "issues"]
    assert "another mirror" in shell.run_command("changes", "--after", 10**9, expected_exit_code=2).stderr
    assert "not a resource" in shell.run_command("changes", "--only", "isues", expected_exit_code=2).stderr

    shutil.rmtree(output / "@state")
    assert apply_changes({}, run_changes(shell)) == after and not (output / "@state").exists()
    assert "no change log" in shell.run_command("changes", *cursor, expected_exit_code=2).stderr


@pytest.mark.slow
def test_status_with_max_age_fails_on_stale_or_incomplete_mirror(shell, gitlab):
    projects = [gitlab.world.ensure_project(path) for path in ("acme/app", "acme/lib")]

    def age_checkpoints(state):
        checkpoints = state.header.checkpoints
        checkpoints |= {n: replace(each, attempted_at="2020-01-01T00:00:00Z") for n, each in checkpoints.items()}

    def check_status(expected_exit_code):
        return shell.run_command("status", "--max-age", "26h", expected_exit_code=expected_exit_code).stderr

    shell.run_command("crawl", "--with", "all")
    check_status(0)
    edit_state(shell.output_directory, age_checkpoints)
    shell.run_command("sync", "--project", "acme/app")
    assert "was last fetched at 2020-01-01" in check_status(1)
    shell.run_command("sync")
    check_status(0)
    gap = StoredGap("failed", "HTTP 500", "")
    edit_state(shell.output_directory, lambda state: state.get_stream(projects[0].id, "issues").add_gap(gap))
    manifest = shell.output_directory / "manifest.yaml"
    manifest.write_text(manifest.read_text().replace("state: complete", "state: running", 1))
    assert "The step areas is interrupted. Failed requests in gaps.jsonl: 1." in check_status(1)
    assert "not a duration" in shell.run_command("status", "--max-age", "26", expected_exit_code=2).stderr


class RandomRunsWithConsumers(RandomRuns):
    """After each run, killed or not, new consumers start, and each earlier consumer resumes from its cursor."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.consumers = [(FeedCursor(0), {})]

    def run_step(self, command):
        was_killed, output = super().run_step(command), self.shell.output_directory
        if not (output / "@state/state.ndjson").exists():
            return was_killed
        feed, results = ChangeFeed(output), []
        for cursor, records in list(self.consumers):
            changes = [json.loads(encode_change(change)) for change in feed.iterate_changes(cursor)]
            sequences = [change["sequence"] for change in changes]
            assert sequences == sorted(sequences) and all(each > cursor.sequence or not each for each in sequences)
            results.append(apply_changes(records, changes))
            if prefix := changes[: self.rng.randrange(len(changes) + 1)]:
                self.consumers.append(
                    (FeedCursor(prefix[-1]["sequence"], prefix[-1]["run"]), apply_changes(records, prefix))
                )
        self.consumers = [self.consumers[0], *self.rng.sample(self.consumers, min(5, len(self.consumers)))]
        # A kill can leave a torn append, a move that is half done, or returned files that the next run logs.
        mirror = feed.mirror
        if not (mirror.pending_transaction or mirror.unfinished_renames or mirror.state.header.needs_log_baseline):
            stored = read_stored_records(output)
            assert all(result == stored for result in results) or (was_killed and (output / "@moving").exists())
        return was_killed


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(11, 11 + int(os.environ.get("RANDOM_RUN_SEEDS", "1"))))
def test_replay_from_any_cursor_reproduces_mirror_under_random_runs(shell, gitlab, seed):
    runs = RandomRunsWithConsumers(shell, gitlab, seed)
    try:
        runs.run_steps(15)
    finally:
        print(*runs.commands, sep="\n")
    assert runs.exit_codes[0] and len(runs.consumers) > 1
