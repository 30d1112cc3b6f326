"""Files written by earlier releases, which every later one must open. Add fixtures; never change one."""

import re
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from kensemble import Model
from kensemble.builtin.stacked.estimator import FittedEstimators
from kensemble.ledger.models import MODEL_FORMATS
from kensemble.pipeline.fit import PlainFunction
from kensemble.pipeline.source_subset import SourceSubset
from kensemble.registry.catalog import load_catalog

FIXTURES = Path(__file__).parents[1] / "fixtures"
FROZEN = sorted(FIXTURES.glob("frozen-*/*/*.json"))


def collect_subclasses(parent):
    return {subclass for child in parent.__subclasses__() for subclass in (child, *collect_subclasses(child))}


def test_every_built_in_model_has_a_tag_and_a_fixture():
    load_catalog()
    built_in = {model for model in collect_subclasses(Model) if model.__module__.startswith("kensemble.")}
    assert built_in - {PlainFunction, FittedEstimators, SourceSubset} == {
        model_format.model_class for model_format in MODEL_FORMATS.values()
    }
    stored = {tag for path in FROZEN for tag in re.findall(r'"model": "(.*)",\n *"fields"', path.read_text())}
    assert stored == set(MODEL_FORMATS)


@pytest.mark.parametrize("tag", MODEL_FORMATS)
def test_every_attribute_has_a_stored_name(tag):
    model_format = MODEL_FORMATS[tag]
    attributes = [field.name for field in fields(model_format.model_class) if field.init]
    assert sorted(model_format.attributes.values()) == sorted(attributes)


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: "/".join(path.parts[-3:]))
def test_frozen_fixture_gives_its_recorded_predictions(workspace, path):
    workspace.run_successfully("apply", path)
    [output] = workspace.path.iterdir()
    # A tolerance is needed because exp and log differ between machines.
    pd.testing.assert_frame_equal(pd.read_csv(output), pd.read_csv(path.with_suffix(".csv")), rtol=1e-6)


def test_format_1_ledger_is_listed_restored_and_extended(workspace, monkeypatch):
    monkeypatch.delenv("KENSEMBLE_HOME")
    shutil.copytree(FIXTURES / "ledger-1/test", workspace.path / "test")
    workspace.write_file(".kensemble/ledger.sqlite", (FIXTURES / "ledger-1/ledger.sqlite").read_bytes())
    rows = workspace.run_json("runs", "registry.yaml")
    assert [(row["public"], row["private"], row["note"]) for row in rows] == [
        (None, None, None),
        (0.375, None, None),
        (0.5, 0.625, "by hand"),
    ]
    assert workspace.run_json("runs", "show", "registry.yaml", rows[1]["id"])["submissions"][0]["ref"] == 1000
    for row in rows:
        workspace.run_successfully("runs", "restore", "registry.yaml", row["id"], "-o", "submission.csv")
    a, b = (np.array(workspace.read_values(name=f"test/{name}.csv")) for name in "ab")
    assert workspace.read_values() == pytest.approx((2 * a + b) / 3)
    workspace.build({"sources": ["test/a.csv"]})
    assert workspace.run_json("runs", "registry.yaml")[1:] == rows
