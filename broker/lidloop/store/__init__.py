"""The SQLite database: its schema, record tables and event log."""
