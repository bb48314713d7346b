"""Formats --help as plain-text panels. Typer's own panels import most of Rich, which doubles the startup time."""

from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

# The commands in the order of --help, grouped by use case.
COMMAND_PANELS = {
    "Mirror a GitLab": ("crawl", "sync", "status", "verify", "areas", "users", "resources", "repository", "demo"),
    "Analyse and publish": ("query", "report", "sample", "publish", "purge", "portal"),
    "Read a backup": ("show", "search", "site"),
    "Audit": ("audit", "diff"),
    "Feed a warehouse": ("load", "changes", "export"),
    "Set up": ("setup", "test", "auth", "account", "config"),
    "Run on several machines": ("cluster", "merge", "control"),
}
HelpRow = tuple[str, tuple[str, str]]  # the panel title and the two columns


def enable_help_panels(app: typer.Typer) -> None:
    app.info.cls = PanelGroup
    for command in app.registered_commands:
        if command.cls in (None, TyperCommand):
            command.cls = PanelCommand
    for group in app.registered_groups:
        if group.typer_instance:
            enable_help_panels(group.typer_instance)


class PanelCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_panels(_get_parameter_rows(self, ctx), formatter)


class PanelGroup(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        help_texts = {
            name: each.get_short_help_str(limit=200) for name, each in self.commands.items() if not each.hidden
        }
        panels = COMMAND_PANELS if ctx.parent is None else {}
        rows = [(title, (n, help_texts.pop(n))) for title, names in panels.items() for n in names if n in help_texts]
        rows += [("Commands", columns) for columns in help_texts.items()]
        _write_panels([*rows, *_get_parameter_rows(self, ctx)], formatter)


def _get_panel_title(item: object, default_title: str) -> str:
    name = getattr(item, "rich_help_panel", None)
    return name if isinstance(name, str) else default_title


def _get_parameter_rows(command: TyperCommand | TyperGroup, ctx: Any) -> list[HelpRow]:
    return [
        (_get_panel_title(parameter, f"{parameter.param_type_name.title()}s"), columns)
        for parameter in command.get_params(ctx)
        if (columns := parameter.get_help_record(ctx))
    ]


def _write_panels(rows: Iterable[HelpRow], formatter: Any) -> None:
    panels: dict[str, list[tuple[str, str]]] = {}
    for panel, columns in rows:
        panels.setdefault(panel, []).append(columns)
    for panel, lines in panels.items():
        with formatter.section(typer.style(panel, bold=True)):
            formatter.write_dl(lines)
