"""Chooses each layer's width."""
