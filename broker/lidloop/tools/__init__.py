"""The tool interface, the permission guard, and the file, shell and MCP tools."""
