# Open Problems: Multimodal Single-Cell Integration (Kaggle, 2022), scored by the mean of each cell's correlation.
# The data is not included. Under root, put a Parquet copy of evaluation_ids.csv and of the sample,
# and a directory for each source with its submission.csv; then rename the sources to match.
root: ../input
competition: open-problems-multimodal
id: row_id
sample: sample_submission.parquet
index: evaluation.parquet
test: "{name}/submission.csv"

segments:
  citeseq: {rows: [0, 6812820]}
  multiome: {rows: [6812820, 65744180]}

# A weight counts only against the others of its segment, so they need not sum to 1.
sources:
  cite-keras-dropout: {segment: citeseq, weight: 1.0}
  cite-keras: {segment: citeseq, weight: 0.7}
  cite-lightgbm: {segment: citeseq, weight: 0.2}
  multi-catboost: {segment: multiome, weight: 1.0}
  multi-torch: {segment: multiome, weight: 0.5}
  multi-sampling: {segment: multiome, weight: 0.3}
  multi-svd: {segment: multiome, weight: 0.2}
  multi-sparse: {segment: multiome, weight: 0.2}

# Correlation ignores each cell's offset and scale, but a mean does not: the widest source would drown the rest.
normalize: {use: zscore, per: cell_id}
combine: weighted
