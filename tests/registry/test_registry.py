"""Test registry parsing, its error messages, and how source names are rendered in the terminal."""

import os
import re

import pytest


@pytest.fixture(autouse=True)
def sources(workspace):
    workspace.write_source("a.csv", [1, 2])
    workspace.write_source("b.csv", [3, 6])


def test_minimal_registry_builds_equal_weight_mean(workspace):
    record = workspace.build("sources: [a.csv, b.csv]")
    assert workspace.read_values() == [2, 4]
    assert record["score"] is None
    [segment] = record["segments"]
    assert (segment["name"], segment["rows"]) == ("all", 2)
    assert segment["weights"] == {"a.csv": 0.5, "b.csv": 0.5}
    assert list(record["seconds"]) == ["read", "fit", "crossfit", "write"]


def test_duplicate_key_error_names_both_lines(workspace):
    error = workspace.build_expecting_error("sources:\n  a: {}\n  b: {}\n  a: {}")
    assert "line 4: 'a' is already set on line 2" in error


def test_source_names_are_not_coerced_to_numbers_or_booleans(workspace):
    for name in ("no", "007", "0.810"):
        workspace.write_source(f"{name}.csv", [1])
    record = workspace.build("test: '{name}.csv'\nsources:\n  no: {weight: 1e-3}\n  007: 0.499\n  0.810: {weight: .5}")
    assert record["segments"][0]["weights"] == {"no": 0.001, "007": 0.499, "0.810": 0.5}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sources: {a.csv: {wieght: .2}}", "2:19: unknown key 'wieght'. Did you mean 'weight'?"),
        ("sources: {a.csv: {weight: 0,7}}", "write decimals with a point"),
        ("sources: {a.csv: {weight: '0,7'}}", "Did you mean 0.7?"),
        ("sources: {a.csv: {weight: .nan}}", "'weight' needs a number"),
        ("sources: {a.csv: {weight: nan}}", "'weight' needs a finite number"),
        ("sources: {a.csv: {weight: true}}", "'weight' needs a number"),
        ("sources: {a.csv: {weight: }}", "'weight' has no value"),
        ("sources: {a.csv: {weight:2}}", "space after the colon"),
        ("sources: [a.csv, a.csv]", "twice"),
        ("sources: [a.cvs]", "no file 'a.cvs'. Did you mean 'a.csv'?"),
        ("sources: {a.csv: {segment: x}}", "unknown segment 'x'"),
        ('sources: ["C:\\new\\best.csv"]', "use single quotes or /"),
        ('sources: ["C:\\Users\\me.csv"]', "use single quotes or /"),
        ("\tsources: [a.csv]", "use spaces"),
        ("note: LB: 0.81", "quote it"),
        ("test: {name}/submission.csv", "quote it"),
        ("sources: [*.csv]", "quote it"),
        ("segments: {s: {rows: '10:20'}}", "such as [10, 20]"),
        ("normalize: zcore", "unknown normalizer 'zcore'. Did you mean 'zscore'?"),
        ("normalize: median", "That is a combiner"),
        ("normalize: {use: clip, lo: 1}", "normalizer 'clip' has no option 'lo'. Did you mean 'low'?"),
        ("normalize: {use: clip, low: true}", "option 'low' of normalizer 'clip' needs a number"),
        ("combine: sorted", "needs the option 'places'"),
        ("combine: greedy", "learns from labels"),
    ],
)
def test_error_shows_line_number_and_excerpt(workspace, line, message):
    registry = f"id: id\n{line}\n"
    if "sources" not in line:
        registry += "sources: [a.csv]"
    error = workspace.build_expecting_error(registry.encode())
    assert message in error
    assert error.startswith("registry.yaml:2:")
    escaped_line = line.replace("\t", "\\t")
    assert f"  2 | {escaped_line}" in error


def test_rows_with_colon_are_not_parsed_as_sexagesimal(workspace):
    assert "such as [10, 20]" in workspace.build_expecting_error("sources: [a.csv]\nsegments:\n  s:\n    rows: 10:20")


def test_all_errors_are_reported_together(workspace):
    error = workspace.build_expecting_error("""
        sources:
          a.csv: {wieght: 2}
          b.csv: {weight: heavy}
          c.csv:
        normalize: zcore
        combine: {use: gmean, flor: 1}
    """)
    assert re.findall(r"registry.yaml:(\d):", error) == ["2", "3", "4", "5", "6"]


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
        "sources: &loop [*loop]",
        "sources: " + "[" * 600 + "]" * 600,
    ],
    ids=["exponential_aliases", "cycle", "nested"],
)
def test_oversized_or_cyclic_yaml_is_rejected_with_one_line(workspace, text):
    assert len(workspace.build_expecting_error(text).splitlines()) == 1


def test_named_entries_override_glob_and_template(workspace):
    for name, value in [("m1", 1), ("m2", 2), ("m10", 4), ("bad", 99)]:
        workspace.write_source(f"input/{name}/sub.csv", [value])
    workspace.write_table("input/odd.csv", id=[0], junk=[50], score=[9])
    workspace.write_file(
        "registries/r.yaml",
        """
        root: ../input
        test: "{name}/sub.csv"
        sources:
          "*": {weight: 2}
          m2: {weight: 1}
          bad: {enabled: false}
          odd: {test: {path: odd.csv, columns: score}}
        """,
    )
    weights = workspace.run_json("build", "registries/r.yaml")["segments"][0]["weights"]
    assert list(weights.items()) == [("m1", 2 / 6), ("m2", 1 / 6), ("m10", 2 / 6), ("odd", 1 / 6)]
    assert workspace.read_values() == [(2 + 2 + 8 + 9) / 6]


def test_variant_overrides_combiner_or_sources(workspace):
    registry = {"sources": ["a.csv", "b.csv"], "variants": {"top": {"combine": "max"}, "a": {"sources": ["a*"]}}}
    workspace.build(registry, "--variant", "top")
    assert workspace.read_values() == [3, 6]
    workspace.build(registry, "--variant", "a")
    assert workspace.read_values() == [1, 2]
    assert "Did you mean 'top'?" in workspace.build_expecting_error(registry, "--variant", "tpo")


def test_build_report_lists_source_metadata_and_output_statistics(workspace):
    workspace.write_file("r.yaml", "sources: {a.csv: {weight: 3, lb: 0.812, url: 'https://example.org/n'}, b.csv: }")
    report = workspace.run_successfully("build", "r.yaml")
    assert re.search(r"a.csv +0.7500 +0.812 +1 +2 +1.0000 +https://example.org/n", report)
    assert "min 1.5, mean 2.25, max 3" in report


def test_markup_and_control_characters_in_names_are_escaped(workspace):
    names = ["lgbm[v2]", "run:100:x", "<b>", "=1+1", "[bold]x", "\x1b[31mred"]
    workspace.write_file("r.yaml", {"sources": {name: {"test": "a.csv"} for name in names}})
    report = workspace.run_successfully("build", "r.yaml", env={"FORCE_COLOR": "1", "COLUMNS": "100"})
    assert all(name in report for name in names[:-1])
    assert "\\x1b[31mred" in report
    assert names[-1] not in report


@pytest.mark.parametrize("width", [20, 40, 80])
def test_narrow_ascii_terminal_does_not_truncate_numbers(workspace, width):
    workspace.write_source("a.csv", [-1.2345e-7, 98765.4])
    names = [f"модель_efficientnet_b{n}_512_seed_0" for n in (4, 5)]
    workspace.write_file("r.yaml", {"sources": {name: {"test": "a.csv", "lb": 0.94321} for name in names}})
    process = workspace.run_subprocess(
        "build", "r.yaml", env=os.environ | {"COLUMNS": str(width), "PYTHONIOENCODING": "ascii"}
    )
    assert process.returncode == 0, process.stderr
    for number_pattern in ("0.94321", "-1.235e-07|-1.234e-07", r"9.877e\+04", "0.5000"):
        assert len(re.findall(number_pattern, process.stdout.partition("Wrote")[0])) == 2
    assert "…" not in process.stdout
    assert "\\u2026" not in process.stdout
