"""Fetches a model from its hub once, before any replica starts.

A child process does the work: the hubs' libraries stay out of the gateway's memory, and a transfer
that hangs can be killed.
"""
