"""The parts of make_seeded_models.py."""
