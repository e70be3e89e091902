"""The parts of make_tiny_models.py."""
