"""LoRA: the adapter of one layer, the adapters of a model, and the bank of named ones."""
