"""The RMS norm, which the other operations share."""
