"""Accuracy of the ranking methods, threshold costs and robustness protocols."""
