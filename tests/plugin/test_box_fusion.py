"""plugins/box_fusion.py, against values computed by hand from the published algorithm."""

import pytest


@pytest.fixture
def fuse(workspace, project_directory):
    def run(cells, options="", weights=None, command=workspace.run_successfully):
        names = [f"source{index}.csv" for index in range(len(cells))]
        for name, cell in zip(names, cells):
            workspace.write_table(name, image_id=["first", "second"], PredictionString=[cell, ""])
        flags = [
            "--plugins",
            project_directory / "plugins/box_fusion.py",
            "--combine",
            f"{{use: box_fusion, {options}}}",
        ]
        return command("blend", *names, *flags, *(["--weights", weights] if weights else []))

    return run


def read_numbers(workspace):
    first, second = workspace.read_cells("PredictionString")
    assert second == ""
    return [float(token) for token in first.split()]


def test_overlapping_boxes_are_averaged_by_score(workspace, fuse):
    fuse(["0.9 10 10 50 50 0.4 200 200 10 10", "0.6 15 10 50 55"])
    assert read_numbers(workspace) == pytest.approx([0.75, 12, 10, 50, 52, 0.2, 200, 200, 10, 10])


def test_source_weights_scale_scores_and_coordinates(workspace, fuse):
    fuse(["0.5 0 0 100 100", "0.5 8 0 100 100"], weights="3,1")
    assert read_numbers(workspace) == pytest.approx([0.5, 2, 0, 100, 100])


def test_boxes_with_different_labels_are_not_fused(workspace, fuse):
    fuse(["3 0.8 0 0 10 10", "7 0.6 0 0 10 10"], "fields: label score x1 y1 x2 y2")
    assert read_numbers(workspace) == pytest.approx([3, 0.4, 0, 0, 10, 10, 7, 0.3, 0, 0, 10, 10])


def test_incomplete_box_names_its_source(workspace, fuse):
    assert "source1.csv" in fuse(["0.9 1 1 5 5", "0.9 1 1 5"], command=workspace.run_expecting_error)
