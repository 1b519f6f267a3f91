"""`transom serve`: OpenAI's HTTP API over the engine's loop. It needs the `serve` extra."""
