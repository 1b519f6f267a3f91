"""The portable attention kernel, for every NVIDIA GPU since Ampere."""
