# Groups and segments: fill in the hidden half of scikit-learn's digits (Alpaydin and Kaynak), made by make_data.py.
# The sources use different units, and two of them hold filler outside their own segment.
root: data/pixels
id: row_id
sample: sample_submission.csv
index: index.csv
test: "{name}.csv"

segments:
  bottom: {rows: [0, 960]}
  right: {where: {half: right}}

sources:
  ridge: {weight: 0.5, note: units 0 to 16}
  neighbours: {segment: bottom, note: units 0 to 1}
  trees: {segment: right, note: units 0 to 255}

normalize: {use: zscore, per: image}
combine: weighted
