"""Data files to named, checked batches."""
