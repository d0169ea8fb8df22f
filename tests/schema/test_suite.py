"""The official JSON Schema Test Suite for draft 2020-12."""

import json

import pytest

from crewai_py.errors import ConfigError
from crewai_py.schema import Shape, validate
from tests.support.shared import shared

# With all of refRemote.json and vocabulary.json, these need a document from elsewhere.
SET_ASIDE = {
    "validate definition against metaschema",
    "remote ref, containing refs itself",
    "strict-tree schema, guards against misspelled properties",
    "tests for implementation dynamic anchor and reference link",
    "$ref and $dynamicAnchor are independent of order - $defs first",
    "$ref and $dynamicAnchor are independent of order - $ref first",
    "$ref to $dynamicRef finds detached $dynamicAnchor",
}


def cases(set_aside):
    return [
        (f"{path.stem}: {group['description']}: {case['description']}", group["schema"], case)
        for path in sorted(shared("data/json_schema_suite").glob("*.json"))
        for group in json.loads(path.read_text(encoding="utf-8"))
        if set_aside
        == (path.stem in ("refRemote", "vocabulary") or group["description"] in SET_ASIDE)
        for case in group["tests"]
    ]


@pytest.mark.slow
def test_every_self_contained_case_gets_the_suites_verdict():
    found = cases(set_aside=False)
    wrong = [name for name, schema, c in found if (not validate(c["data"], schema)) != c["valid"]]
    assert wrong == []
    assert len(found) == 1246


def test_a_case_that_needs_another_document_is_refused():
    found = cases(set_aside=True)
    for _, schema, case in found:
        with pytest.raises(ConfigError, match="never fetches a schema"):
            validate(case["data"], schema)
    assert len(found) == 53


def test_coercion_changes_no_valid_case():
    for name, schema, case in cases(set_aside=False):
        if isinstance(schema, dict):
            coerced = Shape(schema).coerce(case["data"])
            assert coerced == case["data"] or not case["valid"], name
