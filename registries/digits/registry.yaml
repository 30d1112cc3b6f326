# Odd or even? Three small models on scikit-learn's digits, with test-time augmentation. make.py wrote the files.
#
#   kensemble tta registries/digits/registry.yaml --html draws.html
#   kensemble inspect registries/digits/registry.yaml
#   kensemble compare registries/digits/registry.yaml
id: image
sample: sample_submission.csv
metric: logloss
oof: {path: "{name}/oof.csv.gz", draws: 0..10}
test: {path: "{name}/test.csv.gz", draws: 0..32, models: 3}  # 3 fold models x 11 draws
labels: {columns: odd}
cv: {column: fold}

sources: [logistic, trees, network]
combine: confidence

variants:
  median-draws: {reduce: {draws: median}}
  logistic-stack: {combine: {use: stacked, model: logistic, features: [std, range]}}
