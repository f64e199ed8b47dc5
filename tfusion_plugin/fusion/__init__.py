"""The estimator that fuses appearance and time into scores for ranking."""
