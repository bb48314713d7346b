"""The unparsed value of one option at one configuration level."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from copima.config.catalog import Option
from copima.config.interpolation import expand_variables, reject_unexpanded_variable
from copima.config.secrets import redact_text
from copima.config.values import parse_option_value
from copima.exceptions import UsageError


@contextmanager
def attribute_errors_to(subject: str) -> Iterator[None]:
    """Convert a parser's ValueError to a UsageError whose message starts with `subject`."""
    try:
        yield
    except ValueError as error:
        message = f"{subject} {error}"
        raise UsageError(redact_text(message if message.endswith("?") else message + ".")) from None


@dataclass(frozen=True)
class Entry:
    option: Option
    raw_value: Any = field(repr=False)
    source: str  # the SOURCE column of `copima config show`
    subject: str  # the prefix of error messages about this entry
    file: Path | None = None

    def parse_value(self) -> Any:
        with attribute_errors_to(self.subject):
            if self.file is None:
                reject_unexpanded_variable(self.raw_value, self.option)
                return parse_option_value(self.option, self.raw_value)
            if isinstance(self.raw_value, list):
                return parse_option_value(
                    self.option, [expand_variables(item, self.option) for item in self.raw_value], self.file.parent
                )
            return parse_option_value(self.option, expand_variables(self.raw_value, self.option), self.file.parent)
