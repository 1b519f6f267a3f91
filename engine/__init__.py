"""Scheduling, stepping and text. Private: its public names are exported by `transom`."""
