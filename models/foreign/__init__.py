"""Trees of arrays as Transom's leaves, whether they are files or live, and whoever laid them out."""
