"""Runs rounds on the devices. It knows no method and no model."""
