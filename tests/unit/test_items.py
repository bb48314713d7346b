import pickle

import pytest
from itemadapter import ItemAdapter

from copima import items
from copima.gitlab.resources import RESOURCES


def test_each_stored_resource_has_its_own_item_class():
    classes = [getattr(items, name) for name in dir(items) if name not in ("RecordItem", "get_item_class")]
    assert {each.resource for each in classes} == {name for name, each in RESOURCES.items() if each.file_stem == name}
    assert {"BranchItem", "MergeRequestItem", "TreeItem", "VulnerabilityItem"} <= set(dir(items))


def test_item_accepts_new_field_through_adapter_and_survives_pickling():
    item = items.create_item("issues", {"id": 1})
    ItemAdapter(item)["added"] = True
    copy = pickle.loads(pickle.dumps(item))
    assert (type(copy), copy) == (items.IssueItem, {"id": 1, "_resource": "issues", "added": True})


def test_unknown_item_class_raises_error_with_suggestion():
    with pytest.raises(AttributeError, match="Did you mean IssueItem"):
        _ = items.IssuesItem
