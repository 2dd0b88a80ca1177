"""Whether a kernel's source declares a variable without giving it a value. If not, none needs tracing.

This only decides whether to look, so it may say yes in error.
"""

import re
from collections.abc import Iterator

_SKIPPED = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"|^[ \t]*#[ \t]*(?!define)[^\n]*', re.DOTALL | re.MULTILINE
)
_NESTED = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|<[^<>=;]*>")
_SCOPE = re.compile(r"\b(struct|class|union|enum|namespace|extern)\b(alignas\(\w+\)|[^()])*$")
_NO_VARIABLE = re.compile(r"\b(return|goto|throw|delete|using|typedef|struct|class|else|do|static|extern|__shared__)\b")
#: `type name`, and then perhaps `= value` or more names.
_DECLARATION = re.compile(r"[\w:]+(?:[\s*]+[\w:]+)*[\s*]+(\w+\s*(?:[=,@].*)?)", re.DOTALL)


def declares_unset(text: str, lines_with_code: set[int]) -> bool:
    return any(not lines_with_code.isdisjoint(range(first, last + 1)) for first, last in _functions_with_one(text))


def _functions_with_one(text: str) -> Iterator[tuple[int, int]]:
    """The first and last line of each function that declares such a variable."""
    text = _SKIPPED.sub(lambda match: "\n" * match[0].count("\n"), text).replace("\\\n", " \n")
    line, first, depth, found = 1, 0, 0, False
    for statement, ending in re.findall(r"([^;{}]*)([;{}]|$)", text):
        line += statement.count("\n")
        found |= ending == ";" and (depth > 0 or "#" in statement) and _leaves_one_unset(statement)
        if ending == "{" and (depth or not _SCOPE.search(statement)):
            first, depth = first if depth else line, depth + 1
        elif ending == "}" and depth:
            depth -= 1
            if found and not depth:
                yield first, line
                found = False


def _leaves_one_unset(statement: str) -> bool:
    plain = re.sub(r"^\s*(for\s*\(|#\s*define\s+\w+(\([^()]*\))?)", "", statement)
    # Brackets go, and parentheses leave a mark, since they may hold an initial value.
    while plain != (plain := _NESTED.sub(lambda match: " @" if match[0][0] == "(" else " ", plain)):
        pass
    plain = re.sub(r"\b(alignas|__align__|decltype)\s*@", "type ", plain).strip()
    declaration = None if _NO_VARIABLE.search(plain) else _DECLARATION.fullmatch(plain)
    return declaration is not None and any(re.fullmatch(r"[\s*]*\w+\s*", name) for name in declaration[1].split(","))
