"""Fine-tunes a calibrated Plan on the torch engine."""
