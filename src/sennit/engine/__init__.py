"""Requests in, tokens out. A step reads: schedule, run, commit."""
