"""Parsing of a shell command line into the commands that Bash permission rules are matched against."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

lazy import tree_sitter_bash
lazy from tree_sitter import Language, Node, Parser

MAX_COMMAND_LENGTH = 200_000
MAX_SCRIPT_DEPTH = 4  # nesting of `bash -c` and `eval`
MAX_WRAPPER_COUNT = 8
MAX_SYNTAX_DEPTH = 32

# Programs that execute their arguments, each with its options that take a value.
_SAFE_WRAPPERS: dict[str, tuple[str, ...]] = {
    "timeout": ("-s", "-k", "--signal", "--kill-after"),
    "time": (),
    "nice": ("-n", "--adjustment"),
    "nohup": (),
    "command": (),
}
_ALL_WRAPPERS = _SAFE_WRAPPERS | {
    "env": ("-u", "-C"),
    "sudo": ("-u", "-g", "-C", "-D"),
    "xargs": ("-I", "-n", "-P", "-d", "-L", "-a", "-E", "-s"),
    "exec": ("-a",),
    "stdbuf": ("-i", "-o", "-e"),
    "setsid": (),
    "builtin": (),
}
# A wrapper argument that can neither expand into more words nor set a variable.
_SAFE_WRAPPER_ARGUMENT = (
    r"-[psnk]|--(signal|kill-after|foreground|preserve-status|adjustment)(=\w+)?|-?[\d.]+[smhd]?|[A-Z]+"
)
_GIT_VALUE_OPTIONS = ("-C", "-c", "--git-dir", "--work-tree")
_COMMAND_NODE_TYPES = {"command", "declaration_command", "unset_command", "test_command"}
# Syntax that executes only the commands that appear in its parse tree.
_SUPPORTED_NODE_TYPES = _COMMAND_NODE_TYPES - {"test_command"} | {
    "program", "list", "pipeline", "subshell", "negated_command", "comment", "command_name", "word", "number",
    "string", "string_content", "raw_string", "concatenation", "simple_expansion", "variable_name",
    "special_variable_name", "variable_assignment", "command_substitution", "redirected_statement",
    "file_redirect", "file_descriptor", "heredoc_redirect", "heredoc_start", "heredoc_body", "heredoc_end",
    "if_statement", "elif_clause", "else_clause", "while_statement", "do_group",
}  # fmt: skip
# Bash and tree-sitter disagree on unusual whitespace and on some line continuations.
_AMBIGUOUS_SYNTAX = r"[^\S \t\n]|\$\n|\S\\\n|\\\n[\n#]|\\[ \t]|\n\\"


@dataclass
class ParsedCommandLine:
    """The texts of a command line that permission rules are matched against.

    An `allow` rule must match one spelling of each entry of `commands`. A `deny` or `ask` rule applies if it
    matches any of `match_candidates`. `is_fully_parsed` is False if the line may execute more than
    `commands`.
    """

    commands: list[set[str]] = field(default_factory=list)
    match_candidates: set[str] = field(default_factory=set)
    is_fully_parsed: bool = True


def parse_command_line(text: str, depth: int = 0) -> ParsedCommandLine:
    """Parse `text`, which is nested in `depth` levels of `bash -c` or `eval`."""
    root = _get_parser().parse(text.encode(errors="replace")).root_node
    parsed = ParsedCommandLine(
        match_candidates={text.strip()},
        is_fully_parsed=not root.has_error and not re.search(_AMBIGUOUS_SYNTAX, text),
    )
    if root.has_error:
        parsed.match_candidates |= {segment.strip() for segment in re.split(r"[;&|\n()`]", text)}
    scripts: set[str] = set()  # code that the line executes but that the parse tree has only as text
    has_words_after_redirect = False
    for node, node_depth in _walk_tree(root):
        if node_depth > MAX_SYNTAX_DEPTH and node.end_byte - node.start_byte > 2000:
            parsed.is_fully_parsed = False
            continue  # Copying the text at every depth would take quadratic time.
        if not _is_supported_node(node):
            parsed.is_fully_parsed = False
            if node.type in ("word", "heredoc_redirect"):
                scripts.update(_get_node_text(node).split("`")[1::2])
            if node.type == "command":
                scripts.update(_get_node_text(node).split("\n")[1:])
            if len(node.children_by_field_name("destination")) > 1:
                has_words_after_redirect = True
        if node.type in _COMMAND_NODE_TYPES:
            scripts.update(_add_command(parsed, node))
        elif node.type in ("pipeline", "redirected_statement"):
            parsed.match_candidates.add(_get_node_text(node))
        elif node.type == "file_redirect":
            parsed.match_candidates.add(re.sub(r"""[\s"']""", "", _get_node_text(node)))
        elif (
            node.type == "variable_assignment" and node.parent and node.parent.type not in _COMMAND_NODE_TYPES
        ):
            parsed.commands.append({_get_node_text(node)})
    if has_words_after_redirect:  # tree-sitter parses those words as more redirection targets.
        scripts.add(re.sub(r"\d?[<>][>&]? ?[^\s;&|()]+", " ", text))
    for script in scripts if depth < MAX_SCRIPT_DEPTH else ():
        parsed.match_candidates |= parse_command_line(script, depth + 1).match_candidates
    return parsed


@cache
def _get_parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def _walk_tree(root: Node) -> Iterator[tuple[Node, int]]:
    """Yield every named node with its depth. A chain of `&&` or `||` does not add depth."""
    stack = [(root, 0)]
    while stack:
        node, depth = stack.pop()
        yield node, depth
        child_depth = depth + (node.type != "list")
        stack += [(child, child_depth) for child in node.named_children]


def _is_supported_node(node: Node) -> bool:
    """Return whether `node` has no effect other than running the commands in its parse tree."""
    if node.type == "file_redirect":
        # The target must be a descriptor, /dev/null or a file under the working directory, and come last.
        target = r"&(\d|-)|/dev/null|(?![/~])(?!.*\.\.)[\w./-]+"
        return bool(re.fullmatch(rf"(\d|&)?(>>?|<) *({target})", _get_node_text(node)))
    if node.type == "heredoc_redirect":
        # tree-sitter misses some substitutions in a body, so only a quoted body may contain their characters.
        delimiter = next(
            (_get_node_text(child) for child in node.children if child.type == "heredoc_start"), ""
        )
        is_quoted = re.fullmatch(r"""'\w+'|"\w+\"""", delimiter)
        is_literal = is_quoted or not re.search(r"[`$\\]", _get_node_text(node))
        return bool(is_literal) and not node.children_by_field_name("argument")
    if node.type in ("word", "string_content"):
        return not re.search(r"`|\$[({\[]", _get_node_text(node))
    if node.type == "command":
        # After one of these operators tree-sitter parses the next line as part of the command.
        return not any(child.type in ("==", "=~") for child in node.children)
    if node.type == "command_substitution":
        return node.children[0].type == "$("
    return node.type in _SUPPORTED_NODE_TYPES


def _add_command(parsed: ParsedCommandLine, node: Node) -> list[str]:
    """Add the command at `node` to `parsed`, and return the scripts that it passes to a shell."""
    raw_words = [_get_node_text(child) for child in node.children if not child.type.endswith("_redirect")]
    spellings = {" ".join(raw_words), " ".join(_unwrap_command(raw_words, safe_only=True)[-1])}
    parsed.commands.append(spellings)
    parsed.match_candidates |= spellings
    scripts = []
    unquoted_words = _skip_options([_unquote_word(word) for word in raw_words], ())
    for executable, *arguments in _unwrap_command(unquoted_words, safe_only=False):
        program = executable.rpartition("/")[2]
        parsed.match_candidates |= {" ".join([executable, *arguments]), " ".join([program, *arguments])}
        if program == "git":
            parsed.match_candidates.add(" ".join([program, *_skip_options(arguments, _GIT_VALUE_OPTIONS)]))
        if script := _find_script(program, arguments):
            scripts.append(script)
    return scripts


def _unwrap_command(words: list[str], *, safe_only: bool) -> list[list[str]]:
    """Return the command `words`, followed by the command that each nested wrapper executes.

    With `safe_only`, which `allow` rules need, stop at a wrapper or argument that could change what runs.
    """
    wrappers = _SAFE_WRAPPERS if safe_only else _ALL_WRAPPERS
    commands = [words or [""]]
    while len(commands) <= MAX_WRAPPER_COUNT:
        executable, *arguments = commands[-1]
        program = executable if safe_only else executable.rpartition("/")[2]
        if program not in wrappers or (program == "command" and arguments[:1] in (["-v"], ["-V"])):
            break
        operand_count = 1 if program == "timeout" else 0  # the duration
        inner_command = _skip_options(arguments, wrappers[program])[operand_count:]
        wrapper_arguments = arguments[: len(arguments) - len(inner_command)]
        is_safe = all(re.fullmatch(_SAFE_WRAPPER_ARGUMENT, word) for word in wrapper_arguments)
        if not inner_command or (safe_only and not is_safe):
            break
        commands.append(inner_command)
    return commands


def _skip_options(words: list[str], value_options: tuple[str, ...]) -> list[str]:
    """Return `words` without leading options and assignments. Each of `value_options` takes one value."""
    index = 0
    while index < len(words) and re.match(r"-|\w+\+?=", words[index]):
        index += 2 if words[index] in value_options else 1
    return words[index:]


def _find_script(program: str, arguments: list[str]) -> str | None:
    if program == "eval":
        return " ".join(arguments)
    if program in ("bash", "sh", "zsh", "dash"):
        pairs = pairwise(arguments)
        return next((script for option, script in pairs if re.fullmatch(r"-[a-z]*c[a-z]*", option)), None)
    return None


def _unquote_word(word: str) -> str:
    if not re.search(r"""["'\\]""", word) or len(word) > 10_000:
        return word
    try:
        return " ".join(shlex.split(word.removeprefix("$") if word.startswith("$'") else word))
    except ValueError:
        return word


def _get_node_text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")
