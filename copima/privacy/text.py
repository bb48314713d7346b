"""Replaces the identities that text marks by its syntax: mentions, addresses, trailers, URLs and references."""

import ipaddress
import re
from collections.abc import Collection, Iterable
from urllib.parse import unquote_plus, urlsplit

from copima.privacy.pseudonyms import PseudonymGenerator

# Every pattern starts at a word boundary and has a bounded length, so the time is linear in the text.
WORD_START, WORD = r"(?<![\w.+-])", r"[\w.-]{1,255}"
EMAIL = r"[\w.+%-]{1,64}\\?(?:@|%40)(?!\dx\.)[\w-]{1,63}(?:\.[\w-]{1,63}){0,8}\.[^\W\d_]{2,24}"
BRACKETED_EMAIL = r"<[^\s<>@]{1,64}@[^\s<>@]{1,255}>"
# A path ends at GitLab's /-/, so that a ref in a URL gets the same pseudonyms as the ref alone.
SEGMENT = rf"(?!-/){WORD}"
NEXT_SEGMENT = rf"(?:/(?!{EMAIL}){SEGMENT})"
REFERENCE_SUFFIX = r"[#!$%]\d{1,12}(?![a-z0-9])|@[0-9a-f]{7}"
# The branch that GitLab's web editor creates.
WEB_EDITOR_BRANCH = rf"{WORD_START}(?P<editor>{WORD})(?P<patch_suffix>-[\w.]{{1,60}}-patch-\d{{5}})"
# A system note marks the changed parts of a title, also in the middle of a word.
DIFF_MARKER = r"\{[-+]|[-+]\}|</?span[^<>]{0,80}>"
NAME_PARTICLE = r"v[ao]n|de[lnr]?|della|d[aiu]|dos|l[ae]|te[nr]|bin|al"
TRAILER_LABEL = (
    r"[\w-]{1,40}-(?:by|to|with)|cc|from|thanks|(?:co-)?(?:author|approver|assignee|committer|maintainer|reviewer)s?"
)
# `fill_instance_urls` replaces HOSTS and ROOTS.
URL_PREFIX = r"(?<![\w.-])(?:[\w.-]{1,64}@)?(?:HOSTS)(?::\d{1,5})?(?:ROOTS)[/:]|(?:\]\(|href=[\"'])(?:ROOTS)/"
IDENTITY_PATTERN = (
    rf"^(?P<trailer_label>[ \t>*+-]{{0,12}}(?:{TRAILER_LABEL}):[ \t]{{0,8}})(?P<trailer_value>[^\r\n]{{1,1000}})"
    # A name beside its address would identify that address's pseudonym.
    rf"|{WORD_START}(?P<signature>(?:(?-i:[^\sa-z<>:,@])[^\s<>:,@]{{0,40}} (?:(?:{NAME_PARTICLE}) ){{0,2}}){{0,4}}"
    rf"[^\s<>:,@]{{1,40}} {BRACKETED_EMAIL})"
    rf"|(?P<url_prefix>{URL_PREFIX})(?P<url_path>{SEGMENT}{NEXT_SEGMENT}{{0,40}})"
    r"|(?P<route>/-/[\w-]{1,60})"
    rf"|{WORD_START}(?P<email>{EMAIL}"
    r"|[a-z][\w.-]{1,63}@(?![0-9a-f]{7}|v\d|latest)[a-z][\w-]{1,62}(?![\w/:-]|\.\w))"
    rf"|(?<![a-z0-9@])@(?P<mention>(?a:(?:{DIFF_MARKER}|[\w.-]){{0,254}}[a-z0-9]_{{0,9}}(?:/[\w.-]{{1,255}}){{0,40}}))"
    r"|(?P<filter>(?:usernames?|author|assignee|reviewer)(?:[\[\]]|%5[BD]){0,3}=)(?P<filter_value>[\w.%+-]{1,255})"
    r"|(?P<id_prefix>gid://gitlab/(?:User|Namespaces::UserNamespace)/|(?:author|assignee|reviewer|user)_id=)"
    r"(?P<user_id>\d{1,18})"
    r"|/user/avatar/(?P<avatar>\d{1,18}/[^\s)\"']{1,255})"
    rf"|{WORD_START}(?P<pages_namespace>{WORD})(?P<pages_domain>\.gitlab\.io\b)"
    rf"|(?<=://)(?P<self_hosted_pages_namespace>{WORD})(?=\.pages\.)"
    rf"|{WEB_EDITOR_BRANCH}"
    rf"|{WORD_START}(?P<path>{SEGMENT}{NEXT_SEGMENT}{{1,40}})(?P<reference>{REFERENCE_SUFFIX})?"
    r"|(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?![\w]|\.\d)|(?<![\w.:])[0-9a-f]{0,4}(?::[0-9a-f]{0,4}){2,7}(?![\w:])"
)
# Text without any of these cannot match IDENTITY_PATTERN.
PREFILTER = re.compile(r"[@/:=]|\d\.\d|-patch-|gitlab\.io")
TRAILER_ITEM = re.compile(
    rf"(?P<email>{BRACKETED_EMAIL}|{EMAIL})|@(?P<mention>{WORD})|(?P<name>[^\s<>,@](?:(?!\s+{EMAIL})[^<>,@])*)"
)
NOT_A_NAME = re.compile(r"://|[#!]\d|^[\W\d]*$|^[a-z]\S*(?: \S+){5}")  # a link, a reference or a sentence
EMPHASIS_START = re.compile(r"(?<!\w)_")
# GitLab's own routes, which cannot be a namespace's path (lib/gitlab/path_regex.rb).
TOP_LEVEL_ROUTES = frozenset(
    {"admin", "api", "assets", "dashboard", "explore", "groups", "help", "oauth", "projects", "public", "search"}
    | {"snippets", "uploads"}
)


def fill_instance_urls(pattern: str, base_urls: Iterable[str]) -> str:
    """Replace HOSTS and ROOTS in `pattern` with the host names and the paths of `base_urls`."""
    urls = [urlsplit(base_url) for base_url in base_urls]
    hosts = "|".join(sorted({re.escape(url.hostname or "") for url in urls} - {""}))
    roots = "|".join(sorted({re.escape(url.path.rstrip("/")) for url in urls} | {""}, key=len, reverse=True))
    return pattern.replace("HOSTS", hosts).replace("ROOTS", roots)


def replace_username(generator: PseudonymGenerator, username: str, text: str) -> str:
    whole_word = rf"(?<![a-z0-9]){re.escape(username)}(?![a-z0-9])"
    return re.sub(whole_word, generator.hash_username(username), text, flags=re.IGNORECASE)


class TextPseudonymizer:
    def __init__(
        self,
        generator: PseudonymGenerator,
        base_urls: Iterable[str],
        group_paths: Collection[str],
        personal_paths: Collection[str] = (),
    ) -> None:
        """`base_urls` are the instance's. The paths are top-level namespaces, in lower case."""
        self._generator, self._group_paths, self._personal_paths = generator, group_paths, personal_paths
        self._pattern = re.compile(fill_instance_urls(IDENTITY_PATTERN, base_urls), re.IGNORECASE | re.MULTILINE)

    def pseudonymize_text(self, text: str, replace_ips: bool = True) -> str:
        """Pseudonymize `text`. Pass `replace_ips=False` where 1.2.3.4 is more likely a version, as in a tag name."""
        if not PREFILTER.search(text):
            return text
        return self._pattern.sub(lambda match: self._replace_match(match, replace_ips), text)

    def pseudonymize_path(self, path: str) -> str:
        """Pseudonymize `path`. Its leading namespace is treated as a user's unless it is a known group."""
        stem = path.rstrip(".")  # a final period ends the sentence, not the name
        namespace, *segments = stem.split("/")
        if not namespace or namespace.lower() in self._group_paths:
            return path
        # The project of a profile or a website is named after its owner.
        segments = [replace_username(self._generator, namespace, segment) for segment in segments]
        return "/".join([self._generator.hash_username(namespace), *segments]) + path[len(stem) :]

    def _replace_match(self, match: re.Match[str], replace_ips: bool) -> str:
        generator, preceding_text = self._generator, match.string[max(0, match.start() - 200) : match.start()]
        replace_ips |= preceding_text.endswith("//")
        if match["route"]:
            return match[0]
        if match["trailer_label"]:
            return match["trailer_label"] + TRAILER_ITEM.sub(self._replace_trailer_item, match["trailer_value"])
        if match["signature"]:
            return TRAILER_ITEM.sub(self._replace_trailer_item, match[0])
        if namespace := match["pages_namespace"] or match["self_hosted_pages_namespace"]:
            return self.pseudonymize_path(namespace) + (match["pages_domain"] or "")
        if match["url_prefix"]:
            login, at_sign, host = match["url_prefix"].rpartition("@")
            login = generator.hash_username(login) if at_sign and login != "git" else login
            return login + at_sign + host + self._replace_url_path(match["url_path"])
        if address := match["email"]:
            is_ssh_login = address.startswith("git@")
            return address if is_ssh_login else generator.hash_email(address.replace("%40", "@").replace("\\@", "@"))
        if match["mention"]:
            return "@" + self._replace_mention(match["mention"], preceding_text)
        if match["filter"]:
            value = unquote_plus(match["filter_value"])
            pseudonym = generator.hash_name(value) if " " in value else generator.hash_username(value)
            return match["filter"] + pseudonym.replace(" ", "+")
        if match["id_prefix"]:
            return f"{match['id_prefix']}{generator.permute_id(int(match['user_id']))}"
        if match["avatar"]:
            return "/" + generator.hash_value("avatar", match["avatar"])
        if match["editor"]:
            return self._replace_web_editor_branch(match)
        if match["reference"]:
            return self.pseudonymize_path(match["path"]) + match["reference"]
        if match["path"]:
            return self._replace_other_path(match["path"], replace_ips)
        return self._replace_ip(match[0]) if replace_ips else match[0]

    def _replace_mention(self, mention: str, preceding_text: str) -> str:
        markers, name = "".join(re.findall(DIFF_MARKER, mention)), re.sub(DIFF_MARKER, "", mention)
        stem = name.rstrip("_") if EMPHASIS_START.search(preceding_text.rpartition("\n")[2]) else name
        return mention if stem in ("all", "here") else markers + self.pseudonymize_path(stem) + name[len(stem) :]

    def _replace_web_editor_branch(self, match: re.Match[str]) -> str:
        return self._generator.hash_username(match["editor"]) + match["patch_suffix"]

    def _replace_ip(self, text: str) -> str:
        try:
            address = ipaddress.ip_address(text)
        except ValueError:
            return text
        return text if address.is_loopback or address.is_unspecified else self._generator.hash_value("ip", str(address))

    def _replace_trailer_item(self, match: re.Match[str]) -> str:
        item = match[0]
        if match["email"]:
            return item.replace(address := item.strip("<>"), self._generator.hash_email(address))
        if match["mention"]:
            return "@" + self._generator.hash_username(match["mention"])
        if NOT_A_NAME.search(item):
            return self.pseudonymize_text(f"({item}")[1:]  # after a parenthesis, it cannot match as another trailer
        return self._generator.hash_name(item) + item[len(item.rstrip()) :]

    def _replace_url_path(self, path: str) -> str:
        if user_route := re.match(r"(api/v4/users/)(\d{1,18})\b(.*)", path):
            return f"{user_route[1]}{self._generator.permute_id(int(user_route[2]))}{user_route[3]}"
        if profile_route := re.match(r"((?:admin/|api/v4/)?(?:users|u)/)(.+)", path):
            return profile_route[1] + self.pseudonymize_path(profile_route[2])
        if path.partition("/")[0] in TOP_LEVEL_ROUTES or "/user/avatar/" in path:
            return self._replace_other_path(path, replace_ips=True)
        return self.pseudonymize_path(path)

    def _replace_other_path(self, path: str, replace_ips: bool) -> str:
        """Pseudonymize a `path` that need not start with a namespace. Only `personal_paths` count as users."""
        if "/user/avatar/" in path:
            return self._generator.hash_value("avatar", path)
        segments = re.sub(WEB_EDITOR_BRANCH, self._replace_web_editor_branch, path).split("/")
        segments[0] = self._replace_ip(segments[0]) if replace_ips else segments[0]
        for index, segment in enumerate(segments):
            if segment.lower() in self._personal_paths or segment.lower() in self._group_paths:
                return "/".join([*segments[:index], self.pseudonymize_path("/".join(segments[index:]))])
        return "/".join(segments)
