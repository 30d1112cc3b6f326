"""The history of runs and submissions, and the stored formats of a fitted blend."""
