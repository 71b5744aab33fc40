"""Message storage, delivery and limits, and the registry of external peers."""
