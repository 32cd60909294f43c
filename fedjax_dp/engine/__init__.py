"""Streams users through the devices. It knows no algorithm and no model."""
