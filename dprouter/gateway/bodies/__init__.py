"""Reads what a client sent, within limits, and without changing a byte of it."""
