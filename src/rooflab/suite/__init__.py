"""The pytest plugin: a verdict and a time limit for each test."""
