"""The static site. Only this package needs the site extra."""

from importlib.util import find_spec

from copima.exceptions import UsageError


def list_missing_packages() -> list[str]:
    return [name for name in ("jinja2", "nh3", "plotly") if find_spec(name) is None]


def require_site_extra() -> None:
    if missing_packages := list_missing_packages():
        raise UsageError(
            f"This command needs {', '.join(missing_packages)}, from copima's site extra. "
            'In the source directory of copima, run: pip install ".[site]"'
        )
