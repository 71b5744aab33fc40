"""Size limits for query results. A row count is not enough, because one row may hold a megabyte."""

from collections.abc import Callable, Iterable

MAX_PAGE_SIZE = 8_000_000  # characters or bytes


def take_page[T](rows: Iterable[T], get_size: Callable[[T], int], max_size: int = MAX_PAGE_SIZE) -> list[T]:
    """Return the first rows, up to and including the one that makes their total size exceed `max_size`."""
    page = []
    total_size = 0
    for row in rows:
        page.append(row)
        total_size += get_size(row)
        if total_size > max_size:
            break
    return page
