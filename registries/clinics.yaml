# Simulated lengths of stay, blended with the other columns of each row. See docs/metadata.md.
root: data/clinics
sources: [trees, network]
oof: "{name}/oof.csv"
test: "{name}/submission.csv"
labels: {path: train.csv, columns: days}
index: test.csv
cv: {group: patient}
metric: rmse
combine: {use: linear, per: site, features: [age]}
variants:
  by-site: {combine: {use: linear, per: site}}
