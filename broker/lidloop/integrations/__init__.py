"""The MCP server and hooks through which Claude Code, Codex and other MCP clients join as peers."""
