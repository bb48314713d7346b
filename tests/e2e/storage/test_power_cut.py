import random
import shutil
import signal
import sys
from functools import partial

import pytest
from e2e.storage.power_cut import cut_power_at_fsync
from e2e.storage.support import HOUR, count_deletions, read_history
from fakes.oracle import assert_mirror_matches_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulation reads /proc")


def run_with_power_cuts(shell, rng, *arguments):
    """Repeat a command until it finishes, and return the number of cuts."""
    disk, cut_count = shell.working_directory / "disk", 0
    while True:
        cut = partial(
            cut_power_at_fsync, rng.randrange(1, 10) + 3 * cut_count, shell.output_directory, disk, rng.randrange(3)
        )
        result = shell.run_command(*arguments, "--no-progress", setup_function=cut, expected_exit_code=None)
        if result.exit_code != -signal.SIGKILL:
            assert result.exit_code == 0, result.stderr
            return cut_count
        if (shell.output_directory / ".copima").exists():
            (shell.output_directory / ".copima").rename(disk / ".copima")
        shutil.rmtree(shell.output_directory)
        disk.rename(shell.output_directory)
        cut_count += 1


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 5))])
def test_crawl_and_sync_lose_and_repeat_nothing_when_unsynced_writes_are_dropped(shell, gitlab, app, seed):
    rng, world = random.Random(seed), gitlab.world
    shell.output_directory.mkdir()
    assert run_with_power_cuts(shell, rng, "crawl") >= 5
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert not read_history(shell.output_directory)

    world.delete_row(app.get_list("issues")[0])
    world.update_row(app.get_list("issues")[0], title="Edited")
    world.rename_area(world.ensure_project("other/project0"), "renamed")
    world.delete_row(world.ensure_project("other/project1"))
    world.clock.advance_time(HOUR)
    assert run_with_power_cuts(shell, rng, "sync") >= 5
    assert_mirror_matches_server(shell.output_directory, gitlab)
    assert count_deletions(shell.output_directory) == {"issues": 1, "notes": 1, "projects": 1}
    assert (shell.output_directory / "@removed/3/issues.jsonl.old").exists()
    shell.run_command("verify")
