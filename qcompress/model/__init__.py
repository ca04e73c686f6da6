"""Models on disk and in memory: loading, weighted layers, the archive."""
