"""The server's own options. This module needs nothing from the `serve` extra."""

import dataclasses
import re

from transom.engine.checks import check_int

API_KEY_VARIABLE = "TRANSOM_API_KEY"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = dataclasses.field(default=None, repr=False)
    max_queue_len: int = 1024
    max_body_bytes: int = 4 * 2**20

    def __post_init__(self) -> None:
        check_int("--port", self.port, 0, 65535)
        check_int("--max-queue-len", self.max_queue_len, 0)
        check_int("--max-body-bytes", self.max_body_bytes, 1)
        # An empty key or host is more likely an unset shell variable than a wish to be open to all.
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise ValueError("the API key must be visible ASCII characters, at least one")
        if not self.host:
            raise ValueError("--host is empty: 0.0.0.0 listens on every interface")
