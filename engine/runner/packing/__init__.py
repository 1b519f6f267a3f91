"""Pads and lays out, on the host, the inputs of each program."""
