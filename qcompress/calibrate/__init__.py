"""Turns a prepared graph, with or without data, into a Plan."""
