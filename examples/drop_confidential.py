"""Excludes confidential issues and epics, their notes, and internal notes from the mirror."""

from copima.hooks import DROP, Drop, HookContext, Record


def pre_write(record: Record, context: HookContext) -> Drop | None:
    return DROP if record.get("confidential") or record.get("internal") else None
