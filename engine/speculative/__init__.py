"""Speculative decoding: proposers guess tokens, and one verifier keeps those that the model would have drawn."""
