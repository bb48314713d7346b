"""Renders a page's template."""

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from copima.archive import threads
from copima.archive.content import format_time, get_username
from copima.archive.site import paths
from copima.archive.site.catalog import SECTION_TITLES, Catalog
from copima.archive.site.links import AreaContext, Linker
from copima.archive.site.markdown import render_emoji, render_markdown
from copima.archive.site.pages import Header, Page
from copima.gitlab.references import list_ancestor_paths


class Renderer:
    def __init__(self, catalog: Catalog, host: str) -> None:
        self._catalog = catalog
        self._environment = Environment(
            loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True, auto_reload=False
        )
        functions = (format_time, get_username, render_emoji, render_markdown, list_ancestor_paths, paths.get_area_page)
        self._environment.globals |= {function.__name__: function for function in functions}
        self._environment.globals |= {"threads": threads, "section_titles": SECTION_TITLES}
        self._environment.globals["site_name"] = host.partition("://")[2].rstrip("/") or host

        # Jinja would copy its slow chain of globals for each page.
        self._templates = {name: self._environment.get_template(name) for name in self._environment.list_templates()}
        for template in self._templates.values():
            template.globals = dict(template.globals)
        self._cached_header: object = None
        self._header_html: dict[tuple[str, str], Markup] = {}

    def render_page(self, page: Page, area: AreaContext) -> bytes:
        slug = (
            page.variables["record"]["slug"]
            if page.variables.get("section") == "wikis" and "record" in page.variables
            else None
        )
        linker = Linker(self._catalog, area, f"{page.path}/{paths.PAGE_FILE}", slug and str(slug))
        header_html = self._render_header(page.variables.get("header"), page.variables.get("section", ""), linker)
        template = self._templates[f"{page.template}.html"]
        return template.render(page.variables, links=linker, header_html=header_html).encode(errors="replace")

    def _render_header(self, header: Header | None, section: str, linker: Linker) -> Markup:
        if header is not self._cached_header:
            self._cached_header, self._header_html = header, {}
        if (key := (section, linker.root)) not in self._header_html:
            html = self._templates["header.html"].render(header=header, section=section, links=linker)
            self._header_html[key] = Markup(html)
        return self._header_html[key]

    def render_navigation(self) -> Markup:
        """Return the header for the front page, which is the report."""
        linker = Linker(self._catalog, AreaContext(), paths.PAGE_FILE)
        return Markup(self._templates["navigation.html"].render(links=linker))
