"""Graph surgery. Passes choose no numbers and never import torch."""
