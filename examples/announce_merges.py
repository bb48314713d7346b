"""Prints each merged merge request that is new or has changed, and each failure."""

from copima.hooks import Gap, HookContext, Record


def post_write(record: Record, context: HookContext) -> None:
    if context.resource == "merge_requests" and record["state"] == "merged":
        print(f"merged: {context.area}!{record['iid']} {record['title']!r}")


def on_error(gap: Gap, context: HookContext) -> None:
    print(f"failed: {context.area} {gap.resource} {gap.detail!r}")
