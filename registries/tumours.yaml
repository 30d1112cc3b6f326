# Four scikit-learn models on the Wisconsin breast cancer data (Wolberg, Street and Mangasarian), made by make_data.py.
root: data/tumours
sample: sample_submission.csv
test: "{name}/submission.csv"
oof: "{name}/oof.csv"
labels: {path: train.csv, columns: malignant}
metric: logloss
plugins: ../plugins

sources: [logistic, forest, neighbours, bayes]
combine: auto

variants:
  log-odds: {combine: logit_mean}
