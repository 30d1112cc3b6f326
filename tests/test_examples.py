"""Build the example registries and score their outputs against the true test labels."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import log_loss


def test_tumour_blend_has_lower_test_log_loss_than_every_source(workspace, project_directory):
    process = workspace.run_subprocess("build", project_directory / "registries/tumours.yaml")
    assert process.returncode == 0, process.stderr
    row_indices = [int(row_id[1:]) for row_id in workspace.read_cells("id")]
    y = 1 - load_breast_cancer().target[row_indices]
    source_paths = project_directory.glob("registries/data/tumours/*/submission.csv")
    sources = [pd.read_csv(path)["malignant"] for path in source_paths]
    assert len(sources) == 4
    assert log_loss(y, workspace.read_values("malignant")) < min(log_loss(y, source) for source in sources)


def test_pixel_blend_correlates_with_masked_pixels(workspace, project_directory):
    workspace.run_successfully("build", project_directory / "registries/pixels.yaml")
    images = load_digits().images[1500:1560]
    masked_pixels = np.r_[images[:30, 4:].reshape(30, 32), images[30:, :, 4:].reshape(30, 32)]
    blend = np.reshape(workspace.read_values("target"), (60, 32))
    assert np.mean([np.corrcoef(predicted, actual)[0, 1] for predicted, actual in zip(blend, masked_pixels)]) > 0.8
