"""The Scrapy items: one for each record, with a class for each resource, such as `IssueItem` for `issues`."""

import re
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar

from copima.gitlab.resources import RESOURCES
from copima.records import Record

RESOURCE_FIELD = "_resource"


class RecordItem(dict[str, Any]):
    """A record's fields, and its resource's name in `_resource`. It is a dict, so a pipeline can add any field."""

    __slots__ = ()
    resource: ClassVar[str]


def _get_class_name(resource: str) -> str:
    singular = re.sub(r"(?<=ch|sh|ss|us)es$|(?<!s)s$", "", re.sub(r"ies$", "y", resource))
    return f"{singular.title().replace('_', '')}Item"


@cache
def get_item_class(resource: str) -> type[RecordItem]:
    """Return the class of the resource's items. Unlike an import, this works before a plugin is loaded."""
    return type(_get_class_name(resource), (RecordItem,), {"resource": resource, "__slots__": ()})


def create_item(resource: str, record: Record) -> RecordItem:
    item = get_item_class(resource)(record)
    item[RESOURCE_FIELD] = resource
    return item


def _list_resources_by_class_name() -> dict[str, str]:
    return {_get_class_name(name): name for name, resource in RESOURCES.items() if resource.file_stem == name}


def __getattr__(name: str) -> type[RecordItem]:
    if resource := (resources := _list_resources_by_class_name()).get(name):
        return get_item_class(resource)
    suggestion = "".join(f" Did you mean {match}?" for match in get_close_matches(name, resources, 1))
    raise AttributeError(f"{__name__} has no item class {name}.{suggestion}")


def __dir__() -> list[str]:
    return ["RecordItem", "get_item_class", *_list_resources_by_class_name()]
