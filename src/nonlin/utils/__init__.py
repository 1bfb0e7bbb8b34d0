"""Helpers that know nothing of activations."""
