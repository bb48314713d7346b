"""SQL queries and exports, which read only the files of a mirror."""

from importlib.util import find_spec

from copima.exceptions import UsageError


def require_extra(*packages: str, extra: str = "analysis") -> None:
    if missing_packages := [name for name in packages if find_spec(name) is None]:
        raise UsageError(
            f"This command needs {' and '.join(missing_packages)}, from copima's {extra} extra. "
            f'In the source directory of copima, run: pip install ".[{extra}]"'
        )
