"""Checks before a launch, and the cause of a failure after it."""
