"""Task metrics. Each scores both models on the same samples, so that their difference has a narrow interval."""
