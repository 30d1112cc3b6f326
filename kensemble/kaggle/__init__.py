"""Adapter for Kaggle's clients, kagglesdk and kagglehub. They are imported on the first request."""
