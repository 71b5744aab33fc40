"""The `ModelClient` protocol, its typed requests and responses, and its two implementations."""
