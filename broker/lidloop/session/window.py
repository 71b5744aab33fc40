"""The allocation of a context window."""

from dataclasses import dataclass

# Compaction starts at this fraction of the capacity above the context message. The remainder holds the steps
# that are taken while the summary is generated.
COMPACTION_FRACTION = 0.6


@dataclass(frozen=True)
class ContextWindow:
    """A context window of `size` tokens, and the limits that are derived from it."""

    size: int

    @property
    def min_response_tokens(self) -> int:
        """The capacity that every request must leave for its response."""
        return min(8000, self.size // 8)

    @property
    def max_summary_tokens(self) -> int:
        return min(8000, self.size // 8)

    @property
    def max_result_bytes(self) -> int:
        return min(30_000, self.size // 4)

    def get_compaction_threshold(self, base_token_count: int) -> int:
        """Return the context size at which compaction starts, given the size that it cannot remove."""
        capacity = self.size - self.min_response_tokens - base_token_count
        return base_token_count + int(COMPACTION_FRACTION * capacity)
