"""Finds the directories of a sharded crawl, and rejects any set that is not one complete crawl."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from copima.config.catalog import OPTIONS
from copima.exceptions import UsageError
from copima.planning.saved import SavedPlan, mask_sealed_options
from copima.storage.paths import MANIFEST_FILE
from copima.storage.reader import MirrorReader, open_mirror
from copima.storage.summary import FINISHED_STATES

SHARD_KEY, SAMPLE_FILE_KEY = OPTIONS["shard"].yaml_key, OPTIONS["projects_from"].yaml_key
MAX_LISTED_SHARDS = 8


def get_shard_directory_name(index: int, count: int) -> str:
    return f"shard-{index}-of-{count}"


@dataclass(frozen=True)
class Shard:
    mirror: MirrorReader
    index: int
    count: int

    @property
    def root(self) -> Path:
        return self.mirror.root

    @property
    def plans(self) -> list[SavedPlan]:
        """The saved plans, without --shard."""
        plans = self.mirror.state.header.scope.plans
        return [replace(plan, options={k: v for k, v in plan.options.items() if k != SHARD_KEY}) for plan in plans]


def find_shard_roots(directories: Iterable[Path]) -> Iterator[Path]:
    """Yield the root of each shard. Each of `directories` is a shard, or contains shards."""
    for directory in directories:
        if not directory.is_dir():
            raise UsageError(
                f"{directory} is not a directory. Pass the shards' output directories, copied to this machine."
            )
        if (directory / MANIFEST_FILE).exists():
            yield directory
        elif roots := sorted(path.parent for path in directory.glob(f"*/{MANIFEST_FILE}")):
            yield from roots
        else:
            raise UsageError(f"{directory} is no shard and contains none: there is no {MANIFEST_FILE}. Check the path.")


def _read_shard(root: Path, state_directory: Path | None) -> Shard:
    # A shard of format 1 has its state in a registry, which `copima cluster` puts in a subdirectory of --state-dir.
    mirror = open_mirror(root)
    for directory in (
        sorted(state_directory.glob("[!@]*/")) if state_directory and mirror.state.header.is_rebuilt else ()
    ):
        if not (candidate := open_mirror(root, directory)).state.header.is_rebuilt:
            mirror = candidate
    names = {str(plan.options.get(SHARD_KEY)) for plan in mirror.state.header.scope.plans}
    if len(names) != 1 or not (match := re.fullmatch(r"(\d{1,6})/(\d{1,6})", names.pop())):
        raise UsageError(f"{root} is not a shard: its crawls had no --shard, or different ones. Omit it.")
    return Shard(mirror, int(match[1]), int(match[2]))


def read_shards(roots: Iterable[Path], state_directory: Path | None) -> list[Shard]:
    """Return the shards ordered by index."""
    shards = sorted((_read_shard(root, state_directory) for root in roots), key=lambda shard: shard.index)
    for previous, shard in pairwise(shards):
        _require_same_crawl(shards[0], shard)
        if previous.index == shard.index:
            raise UsageError(f"{previous.root} and {shard.root} are both shard {shard.index}/{shard.count}. Pass one.")
    count = shards[0].count
    if missing := sorted(set(range(1, count + 1)) - {shard.index for shard in shards}):
        names = ", ".join(f"{index}/{count}" for index in missing[:MAX_LISTED_SHARDS])
        names += ", …" * (len(missing) > MAX_LISTED_SHARDS)
        raise UsageError(f"Missing: shard {names}. Pass the directories of all {count} shards.")
    for shard in shards:
        _require_finished(shard, {step for shard in shards for step in shard.mirror.manifest.steps})
    return shards


def _describe_crawl(shard: Shard, is_masked: bool = False) -> dict[str, Any]:
    manifest = shard.mirror.manifest
    description = {"host": manifest.host, "number of shards": shard.count, "pseudonym key": manifest.pseudonyms}
    for number, plan in enumerate(shard.plans):
        # The path of a --projects-from file differs between machines, so its content is compared instead.
        options = plan.options | ({SAMPLE_FILE_KEY: plan.sample} if plan.sample else {})
        options = mask_sealed_options(options) if is_masked and manifest.pseudonyms else options
        description |= {f"{key} of crawl {number + 1}" if number else key: value for key, value in options.items()}
    return description | {"number of saved scopes": len(shard.plans)}


def _require_same_crawl(first: Shard, shard: Shard) -> None:
    expected, actual = _describe_crawl(first), _describe_crawl(shard)
    if name := next((name for name in expected | actual if expected.get(name) != actual.get(name)), None):
        values = " and ".join(
            str(_describe_crawl(each, is_masked=True).get(name) or "none")[:80] for each in (first, shard)
        )
        raise UsageError(
            f"{first.root} and {shard.root} are not shards of one crawl: they differ in {name} ({values}). "
            "Omit the one that does not belong, or crawl it again with the options of the others."
        )


def _require_finished(shard: Shard, steps: set[str]) -> None:
    for name in sorted(steps) or ["areas"]:
        state = step.state if (step := shard.mirror.manifest.steps.get(name)) else "not started"
        if state not in FINISHED_STATES:
            raise UsageError(
                f"{shard.root} (shard {shard.index}/{shard.count}) is not finished: its step {name} is {state}. "
                "Let it finish, or run `copima cluster` or its crawl again."
            )
