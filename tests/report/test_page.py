"""Test the HTML reports that `--html` writes."""

import base64
import os
import re
import shutil
import subprocess
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pytest
from draw_cases import write_noisy_sources

from kensemble.diagnostics import figure_sample

SOURCE_NAMES = ["<b>one&</b>", r"$\two$ 模型", "_three\x1b"]
ESCAPED_NAMES = [*SOURCE_NAMES[:2], r"_three\x1b"]


def extract_figure_texts(page):
    """Return the text elements of each embedded SVG figure, by the figure's title."""
    images = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)">', page)
    svg_by_title = {unescape(title): ElementTree.fromstring(base64.b64decode(data)) for title, data in images}
    return {title: [element.text for element in svg.findall(".//{*}text")] for title, svg in svg_by_title.items()}


def render_page(workspace, *arguments):
    workspace.run_successfully(*arguments, "--html", "page.html")
    return (workspace.path / "page.html").read_text(encoding="utf-8")


@pytest.fixture
def registry(workspace, monkeypatch):
    monkeypatch.setattr(figure_sample, "_MAX_EMBEDDED_ROWS", 30)
    monkeypatch.setattr(figure_sample, "_MAX_ROW_COUNT", 60)
    keys, _ = write_noisy_sources(workspace, row_count=120)
    sources = {
        name: {side: f"s{index}/{side}.csv" for side in ("oof", "test")} for index, name in enumerate(SOURCE_NAMES)
    }
    return workspace.write_file("registry.yaml", keys | {"sources": sources})


@pytest.mark.parametrize(
    ("command", "titles"),
    [
        (["build"], ["weights", "correlation of predictions", "distributions of predictions"]),
        (
            ["inspect"],
            [
                "leaving out each source",
                "correlation of predictions",
                "correlation of spreads (std)",
                "distributions of predictions",
                "pairs of predictions",
                "pairs of spreads (std)",
                "t-SNE",
            ],
        ),
        (
            ["tta", "--side", "oof"],
            [
                "convergence",
                "mean against std",
                "range, std and IQR",
                "some rows' draws",
                "pairs of predictions",
                "pairs of spreads (std)",
                "t-SNE",
            ],
        ),
    ],
    ids=["build", "inspect", "tta"],
)
def test_page_has_expected_figures_escapes_names_and_is_self_contained(workspace, registry, command, titles):
    page = render_page(workspace, *command, registry)
    figures = {title.partition(": ")[2]: texts for title, texts in extract_figure_texts(page).items()}
    assert list(figures) == titles
    embedding_texts = figures.pop("t-SNE", None)
    if embedding_texts is not None:
        assert {"predictions", "predictions and spread"} <= set(embedding_texts)
        assert "sample of 60 of the 120 rows" in page
    for texts in figures.values():
        assert set(ESCAPED_NAMES) <= set(texts)
    assert "<b>" not in page
    assert all(name in unescape(page) for name in ESCAPED_NAMES)
    assert all(re.match("#|data:", url) for url in re.findall(r'(?:src|href)="([^"]*)', page))


def test_compare_page_plots_gains_and_weights(workspace, registry):
    figures = extract_figure_texts(render_page(workspace, "compare", registry))
    assert {"mean", "gain in rmse"} <= set(figures["Gains"])
    assert set(ESCAPED_NAMES) <= set(figures["Weights"])


def test_multiclass_draws_are_plotted_for_most_probable_class(workspace, monkeypatch):
    monkeypatch.setattr(figure_sample, "_MAX_EMBEDDED_ROWS", 12)
    np.save("a.npy", np.random.default_rng(0).dirichlet([1, 1, 1], (40, 5)))
    workspace.write_table("train.csv", id=range(40), y=["cat", "dog", "$fox$", "dog"] * 10)
    keys = {"oof": "a.npy", "labels": {"path": "train.csv", "columns": "y"}, "metric": "logloss", "sources": ["a"]}
    page = render_page(workspace, "tta", workspace.write_file("r.yaml", keys))
    assert "most probable class" in page
    assert "density, class $fox$" in extract_figure_texts(page)["OOF: mean against std"]


def test_compare_page_without_labels_plots_blend_similarity(workspace):
    for name, values in zip("abc", np.random.default_rng(0).random((3, 20))):
        workspace.write_source(f"{name}.csv", values)
    figures = extract_figure_texts(
        render_page(workspace, "compare", workspace.write_file("r.yaml", "sources: [a.csv, b.csv, c.csv]"))
    )
    assert {"mean", "median"} <= set(figures["Similarity of the blends"])


def test_outlier_constant_and_text_sources_are_plotted(workspace):
    workspace.write_source("a.csv", [2.7e195, *np.linspace(0, 1, 7)])
    workspace.write_source("b.csv", [1] * 8)
    assert extract_figure_texts(
        render_page(workspace, "inspect", workspace.write_file("r.yaml", "sources: [a.csv, b.csv]"))
    )
    workspace.write_source("a.csv", "xxyyzzxy")
    workspace.write_source("b.csv", "xxyyzzzz")
    page = render_page(workspace, "build", workspace.write_file("r.yaml", "{sources: [a.csv, b.csv], combine: vote}"))
    assert ".750" in extract_figure_texts(page)["Blend: correlation of predictions"]


@pytest.mark.parametrize("command", ["build", "compare", "inspect", "tta"])
@pytest.mark.parametrize("target", ["s0/oof.csv", "registry.html"])
def test_page_never_overwrites_an_input(workspace, registry, command, target):
    registry = registry.rename("registry.html")
    original_bytes = (workspace.path / target).read_bytes()
    assert "cannot write" in workspace.run_expecting_error(command, registry, "--html", target)
    assert (workspace.path / target).read_bytes() == original_bytes


def test_failed_command_leaves_existing_page_unchanged(workspace):
    page = workspace.write_file("page.html", "earlier")
    workspace.run_expecting_error("inspect", workspace.write_file("r.yaml", "sources: [a.csv]"), "--html", page)
    assert page.read_text() == "earlier"


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_chromium_renders_embedded_figures(workspace, registry, tmp_path):
    from matplotlib.image import imread

    render_page(workspace, "build", registry)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    flags += ["window-size=1130,1600", f"screenshot={tmp_path / 'page.png'}"]
    command = ["chromium", *(f"--{flag}" for flag in flags), (workspace.path / "page.html").as_uri()]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    pixels = np.round(imread(tmp_path / "page.png")[:, :, :3] * 255)
    # Only the bars of the weights are filled with this blue.
    assert (pixels == (0x00, 0x72, 0xB2)).all(axis=2).sum() > 10_000
