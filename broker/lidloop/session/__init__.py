"""The agent loop, its transcript and compaction. This package has no knowledge of goals or providers."""
