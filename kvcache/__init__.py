"""The paged KV cache: page arrays, and the table that says who owns which page."""

from transom.kvcache.block_table import BlockTable, Reservation
from transom.kvcache.pages import allocate_pages, copy_pages, rotate_and_write, write_pages

__all__ = ["BlockTable", "Reservation", "allocate_pages", "copy_pages", "rotate_and_write", "write_pages"]
