"""Generates the option tables of the manual: python -m copima.config.reference docs/configuration.md"""

import sys
from pathlib import Path

from copima.config.catalog import OPTIONS, SECTIONS, Option

START_MARKER, END_MARKER = "<!-- options -->", "<!-- end of options -->"


def update_option_tables(page: str) -> str:
    prefix, _, remainder = page.partition(START_MARKER)
    tables = "\n".join(_format_table(section) for section in SECTIONS)
    return f"{prefix}{START_MARKER}\n\n{tables}\n{remainder[remainder.index(END_MARKER) :]}"


def _format_table(section: str) -> str:
    header = f"### {section}\n\n| YAML key | Flag | Variable | Default | Meaning |\n|---|---|---|---|---|\n"
    return header + "".join(_format_row(option) for option in OPTIONS.values() if option.section == section)


def _format_row(option: Option) -> str:
    flag = "none: a secret" if option.secret else f"`{option.flag}`"
    variables = ", ".join(f"`{name}`" for name in (*option.variable_aliases, option.setting))
    default = f"`{option.default_text}`" if option.default_text else ""
    notes = [option.help]
    if option.needs_trust:
        notes.append("Restricted.")
    if option.is_list:
        notes.append("A list.")
    if option.choices:
        notes.append(f"Values: {', '.join(option.choices)}.")
    if option.le is not None:
        notes.append(f"From {option.ge} to {option.le}.")
    return f"| `{option.yaml_key}` | {flag} | {variables} | {default} | {' '.join(notes)} |\n"


if __name__ == "__main__":
    manual_path = Path(sys.argv[1])
    manual_path.write_text(update_option_tables(manual_path.read_text(encoding="utf-8")), encoding="utf-8")
