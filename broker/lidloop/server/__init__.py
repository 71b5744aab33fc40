"""The broker process: its sockets and request handlers."""
