# SIIM-ISIC Melanoma Classification: two image models, each with 3 folds and 11 augmented draws of every image.
# The predictions are not part of this project. Point root at a directory that holds, for each source:
#
#   NAME/oof.csv            image_name, target, pred, fold, 0, 1, ... 10
#   NAME/all_tta_test.csv   image_name, 0, 1, ... 32    (each fold model's 11 draws in turn)
#
# digits/registry.yaml has the same shape, and runs.
root: ../input
competition: siim-isic-melanoma-classification
id: image_name
metric: auc
oof: {path: "{name}/oof.csv", draws: 0..10}
test: {path: "{name}/all_tta_test.csv", draws: 0..32, models: 3}
labels: {columns: target}
cv: {folds: 20, seed: 42}

sources: [b0, b3]
reduce: {draws: mean, models: mean}
combine: auto

variants:
  # An OOF row has one fold model, so these three score alike and differ only on the test rows.
  folds-mean: {reduce: {models: mean}, combine: mean}
  folds-gmean: {reduce: {models: gmean}, combine: mean}
  folds-median: {reduce: {models: median}, combine: mean}

  weight-grid: {combine: {use: grid, steps: 11}}

  # The test rows get the mean of the 20 fold models.
  stack:
    combine:
      use: stacked
      model: xgboost
      average_folds: true
      params: &trees
        n_estimators: 1200
        learning_rate: 0.01
        max_depth: 2
        subsample: 0.7
        colsample_bytree: 0.9
        gamma: 5
  stack-std:
    combine: {use: stacked, model: xgboost, average_folds: true, params: *trees, features: [std]}
