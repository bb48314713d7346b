"""Renders GitLab Flavored Markdown as HTML that runs no script and loads nothing from outside the site."""

import re
from functools import lru_cache
from html import escape, unescape

import comrak
import nh3
from markupsafe import Markup

from copima.archive.site.links import EXTERNAL_SCHEMES, HEADING_ID_PREFIX, Linker
from copima.archive.site.paths import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from copima.gitlab.references import REFERENCE_PATTERN

# Rendering time is quadratic in the depth of nesting, and in the number of equal headings. So a text with more tags or
# headings than this has no raw HTML and no anchors.
MAX_ELEMENT_COUNT = 5000
# A text with quotes 200 levels deep is shown as its source. So is one that can have more table cells than this, since
# the parser pads each row to the width of the header.
MAX_CELL_COUNT = 500_000
DEEP_QUOTE = re.compile(r">(?:[ \t\d.)*+-]*+>){199}")
HEADING_MARKER = re.compile(r"#[ \t\r\n]|[=-][ \t\r]{0,9}\n")
HEADINGS = [f"h{level}" for level in range(1, 7)]
ALERT_CLASSES = {f"markdown-alert-{name}" for name in ("note", "tip", "important", "warning", "caution")}
# The sanitizer's output is well-formed, and has every attribute value in double quotes.
TAG = re.compile(r'(<[^>"]*+(?:"[^"]*+"[^>"]*+)*+>)')
ATTRIBUTE = re.compile(r' ([\w-]+)="([^"]*)"')
TAGS_WITHOUT_REFERENCES = re.compile(r"<(/?)(?:a|code|pre|kbd)\b")
REFERENCE_SIGIL = re.compile(r"[#!&%~@]")
IMAGE_SIZE = re.compile(r"^\{(?: ?(?:width|height)=\S{1,12}?){1,2}\}")
INLINE_IMAGE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,", re.IGNORECASE)
TABLE_OF_CONTENTS = re.compile(r"^(?:\[\[_TOC_\]\]|\[TOC\])\s*?$", re.MULTILINE)

_CLEANER = nh3.Cleaner(
    tags=nh3.ALLOWED_TAGS - {"area", "map", "nav", "header", "footer", "aside", "article"} | {"input", "section"},
    attributes={
        "a": {"href", "title", "id"},
        "img": {"src", "alt", "title", "width", "height"},
        "input": {"checked"},
        "ol": {"start"},
        "details": {"open"},
        "abbr": {"title"},
        **{tag: {"id"} for tag in ("li", *HEADINGS)},
        **{tag: {"align", "colspan", "rowspan"} for tag in ("td", "th")},
    },
    allowed_classes={
        "a": {"anchor"},
        "div": {"markdown-alert", *ALERT_CLASSES},
        "p": {"markdown-alert-title"},
        "li": {"task-list-item"},
        "section": {"footnotes"},
        "code": {"language-suggestion"},
        "span": {"addition", "deletion"},
    },
    set_tag_attribute_values={"input": {"type": "checkbox", "disabled": ""}},
    url_schemes={*EXTERNAL_SCHEMES, "data"},
    link_rel=None,
    id_prefix=HEADING_ID_PREFIX,
)


def _create_options(is_restricted: bool) -> tuple[comrak.ExtensionOptions, comrak.ParseOptions, comrak.RenderOptions]:
    """Return GitLab's options (lib/banzai/filter/markdown_engines/glfm_markdown.rb), plus emoji codes."""
    extensions, parsing, rendering = comrak.ExtensionOptions(), comrak.ParseOptions(), comrak.RenderOptions()
    extensions.alerts = extensions.autolink = extensions.cjk_friendly_emphasis = extensions.description_lists = True
    extensions.footnotes = extensions.math_code = extensions.math_dollars = extensions.multiline_block_quotes = True
    extensions.strikethrough = extensions.table = extensions.tasklist = extensions.wikilinks_title_before_pipe = True
    extensions.shortcodes, extensions.header_id_prefix = True, None if is_restricted else ""
    parsing.escaped_char_spans = parsing.relaxed_autolinks = parsing.relaxed_tasklist_matching = True
    rendering.escaped_char_spans = rendering.tasklist_classes = True
    rendering.unsafe_, rendering.escape = not is_restricted, is_restricted
    return extensions, parsing, rendering


_OPTIONS = {is_restricted: _create_options(is_restricted) for is_restricted in (True, False)}


def render_markdown(text: object, linker: Linker, note_id: str = "") -> Markup:
    """Render `text` as HTML. `note_id` distinguishes the footnotes of the texts on one page."""
    if "TOC" in (text := str(text or "")):
        text = TABLE_OF_CONTENTS.sub("", text)
    if DEEP_QUOTE.search(text) or _has_too_many_cells(text):
        return Markup("<pre>{}</pre>").format(text)
    is_restricted = len(text) > MAX_ELEMENT_COUNT and (
        max(text.count("<"), len(HEADING_MARKER.findall(text))) > MAX_ELEMENT_COUNT
    )
    html = comrak.render_markdown(text, *_OPTIONS[is_restricted])
    if "<" not in text and html.count("<") == 2 * html.count("<p>"):  # most comments are plain paragraphs
        if not REFERENCE_SIGIL.search(text):
            return Markup(html)
    else:
        html = _CLEANER.clean(html)
    parts, depth = TAG.split(html), 0
    for index, part in enumerate(parts):
        if index % 2 == 0:
            if not depth and REFERENCE_SIGIL.search(part):
                parts[index] = _link_references(unescape(part), linker)
            continue
        if part.startswith("<img"):
            parts[index] = _rewrite_image(_parse_attributes(part), linker, is_in_link=depth > 0)
            parts[index + 1] = IMAGE_SIZE.sub("", parts[index + 1])
        elif part.startswith(("<a ", "<li id=")):
            parts[index] = _rewrite_link(part, linker, note_id)
        if match := TAGS_WITHOUT_REFERENCES.match(part):
            depth += -1 if match[1] else 1
    return Markup("".join(parts))


def _has_too_many_cells(text: str) -> bool:
    if text.count("|") * len(text) <= MAX_CELL_COUNT:
        return False
    blocks = (block.splitlines() for block in re.split(r"\n\r?\n", text))
    return sum(len(rows) * max((row.count("|") for row in rows), default=0) for rows in blocks) > MAX_CELL_COUNT


@lru_cache(4096)
def render_emoji(name: str) -> str:
    """Return the character of the emoji `name`, or else `name` between colons."""
    html = comrak.render_markdown(f":{name}:", *_OPTIONS[True]) if re.fullmatch(r"[\w+-]+", name) else ""
    return match[1] if (match := re.fullmatch(r"<p>([^<&]+)</p>\n", html)) else f":{name}:"


def _parse_attributes(tag: str) -> dict[str, str]:
    return {name: unescape(value) for name, value in ATTRIBUTE.findall(tag)}


def _format_tag(name: str, attributes: dict[str, str]) -> str:
    return f"<{name}{''.join(f' {each}="{escape(value)}"' for each, value in attributes.items() if value)}>"


def _link_references(text: str, linker: Linker) -> str:
    parts: list[str] = []
    position = 0
    for match in REFERENCE_PATTERN.finditer(text):
        if link := linker.link_reference(match):
            parts += escape(text[position : match.start()]), str(link)
            position = match.end()
    return "".join(parts) + escape(text[position:])


def _rewrite_link(tag: str, linker: Linker, note_id: str) -> str:
    attributes = _parse_attributes(tag)
    if "href" in attributes:
        attributes["href"], is_external, attachment = linker.resolve_url(attributes["href"])
        if is_external:
            attributes |= {"class": "external", "rel": "nofollow noreferrer"}
        elif attachment and attributes["href"].endswith(".bin"):
            attributes["download"] = attachment[1].partition("/")[2]
    for name in attributes.keys() & {"id", "href"}:
        if re.match(f"#?{HEADING_ID_PREFIX}fn(ref)?-", attributes[name]):
            attributes[name] += f"-{escape(note_id)}"
    return _format_tag("a" if tag.startswith("<a") else "li", attributes)


def _rewrite_image(attributes: dict[str, str], linker: Linker, is_in_link: bool) -> str:
    """Return an image's HTML. An image that the site lacks becomes a link, so that the page does not request it."""
    source = attributes.get("src", "")
    if INLINE_IMAGE.match(source):
        return _format_tag("img", attributes)
    url, is_external, attachment = linker.resolve_url(source)
    if attachment:
        suffix = attachment[1].rpartition(".")[2].lower()
        if suffix in VIDEO_SUFFIXES:
            return f'<video controls preload="none" src="{escape(url)}"></video>'
        image_url = linker.catalog.run_query("get_svg_data_url", *attachment) if suffix == "svg" else None
        if image_url or (suffix in IMAGE_SUFFIXES and not url.endswith(".bin")):
            return _format_tag("img", attributes | {"src": image_url or url, "loading": "lazy"})
    text = escape(
        f"{'Attachment' if attachment else 'Image, not in the archive'}: {attributes.get('alt') or source[:100]}"
    )
    if is_in_link or not url:
        return f'<span class="missing-image">{text}</span>'
    rel = "nofollow noreferrer" if is_external else ""
    return f"{_format_tag('a', {'href': url, 'class': 'missing-image', 'rel': rel})}{text}</a>"
