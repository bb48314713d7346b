"""Prevents CSV injection: text that a spreadsheet would evaluate as a formula."""

import re

FORMULA_PREFIX = "[-=+@＝＋－＠]"
# A spreadsheet that splits at semicolons or tabs, as Excel does in many locales, ignores the quotes of a
# comma-separated field. Each semicolon, tab and line break inside the field then starts a new cell.
FORMULA_START = re.compile(
    rf"""\A(?=[\t\r\n]|\s*{FORMULA_PREFIX})|(?<=[;\t\r\n])(?=(?:[^\S\t\r\n]|")*{FORMULA_PREFIX})"""
)


def escape_formulas(text: str) -> str:
    """Return the CSV field `text` with an apostrophe at each index where a spreadsheet could start a formula."""
    return FORMULA_START.sub("'", text)
