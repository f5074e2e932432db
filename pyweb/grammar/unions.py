"""`oneOf`, where a tag proves that no value fits two branches. It then means the same as `anyOf`."""

from dataclasses import replace

from pyweb.errors import Unsupported
from pyweb.grammar.shapes import JsonValue, Object


def tagged_objects(union: JsonValue) -> list[Object]:
    """Those of all its branches, with the tag required: an object without it could fit several."""
    branches = [branch.objects() for branch in union.alternatives]
    if branches and all(branches):
        for tag in branches[0][0].by_name:
            if _tells_apart(tag, branches):
                return [replace(each, required=each.required | {tag}) for objects in branches for each in objects]
    raise Unsupported(
        f"the schema's keyword 'oneOf' at {union.path!r:.200} is enforced only between objects that have "
        "different constants in one property; use anyOf"
    )


def _tells_apart(tag: str, branches: list[list[Object]]) -> bool:
    taken: set[object] = set()
    for objects in branches:
        if not all(tag in each.by_name for each in objects):
            return False
        leaves = [leaf for each in objects for leaf in each.by_name[tag].leaves()]
        constants = [constant for leaf in leaves for constant in leaf.constants]
        if not all(leaf.constants for leaf in leaves) or any(isinstance(each, list | dict) for each in constants):
            return False
        if not taken.isdisjoint(constants):
            return False
        taken.update(constants)
    return True
