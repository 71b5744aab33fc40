"""A filter on a local MCP server's standard output that fails at a line over the size limit.

The SDK reads a line of any length, which blocks the broker and takes five times the line's size in memory.
"""

import sys


def copy_lines(max_line_bytes: int, error_message: str) -> None:
    while line := sys.stdin.buffer.readline(max_line_bytes + 1):
        if len(line) > max_line_bytes:
            sys.exit(error_message)
        sys.stdout.buffer.write(line)
        sys.stdout.flush()


if __name__ == "__main__":
    copy_lines(int(sys.argv[1]), sys.argv[2])
