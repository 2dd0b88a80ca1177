"""Splits a C++ file into its declarations, without preprocessing it or knowing its types."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_TOKEN = re.compile(
    r"""//(?:\\\n|[^\n])* | /\*.*?(?:\*/|\Z)
    | (?P<directive> \#(?:\\\n | /\*.*?\*/ | "(?:\\.|[^"\\\n])*" | //[^\n]* | [^\n])* )
    | (?P<code> R"(?P<mark>\w*)\(.*?\)(?P=mark)" | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
      | \d(?:'?[\w.])* | \w+ | \S )""",
    re.VERBOSE | re.DOTALL,
)
_TYPE_WORDS = frozenset({"struct", "class", "union", "enum", "typedef"})
_ATTRIBUTES = frozenset({"__launch_bounds__", "__maxnreg__", "__attribute__", "__align__", "alignas", "decltype"})
_DEEPEST = 64


class _Token(NamedTuple):
    text: str
    start: int
    end: int


@dataclass(eq=False)
class Declaration:
    start: int
    end: int
    #: Its tokens outside any brackets and before any body, without the template's parameters.
    head: list[str]
    words: frozenset[str]
    #: Empty unless it looks like a function, or like a use of a macro.
    function: str
    has_body: bool
    members: list["Declaration"] = field(default_factory=list)


class Outline:
    def __init__(self, text: str) -> None:
        self.text = text
        self.directives: list[_Token] = []
        self._tokens: list[_Token] = []
        self._closing: dict[int, int] = {}
        self._read_tokens()
        self.declarations = self._split(0, len(self._tokens), 0)

    def _read_tokens(self) -> None:
        """Where the branches of an `#if` each open or close a bracket, only the first branch counts."""
        open_: list[int] = []
        depths: list[int] = []
        skipping = 0
        for match in _TOKEN.finditer(self.text):
            token = _Token(match[0], *match.span())
            if match["directive"]:
                self.directives.append(token)
                word = token.text[1:].lstrip()
                if word.startswith("if"):
                    depths.append(len(open_))
                elif depths and word.startswith("el") and not skipping and depths[-1] != len(open_):
                    skipping = len(depths)
                elif depths and word.startswith("endif"):
                    skipping *= skipping != len(depths)
                    depths.pop()
            elif match["code"] and not skipping:
                if token.text in ("(", "[", "{"):
                    open_.append(len(self._tokens))
                elif token.text in (")", "]", "}") and open_:
                    self._closing[open_.pop()] = len(self._tokens)
                self._tokens.append(token)

    def _split(self, position: int, stop: int, depth: int) -> list[Declaration]:
        found: list[Declaration] = []
        while position < stop and depth < _DEEPEST:
            first = position
            head, function, body, position = self._scan(position, stop)
            inner = (body + 1, self._closing.get(body, stop), depth + 1)
            if body >= 0 and _is_scope(head):
                found += self._split(*inner)
            elif head:
                tokens = self._tokens[first:position]
                words = frozenset(token.text for token in tokens)
                members = self._split(*inner) if body >= 0 and _TYPE_WORDS.intersection(head[:1]) else []
                found.append(Declaration(tokens[0].start, tokens[-1].end, head, words, function, body >= 0, members))
        return found

    def _scan(self, position: int, stop: int) -> tuple[list[str], str, int, int]:
        """One declaration: its head, its name if a function, where its body opens or -1, and where the next starts."""
        head: list[str] = []
        function, body = "", -1
        while position < stop:
            token, after = self._tokens[position].text, min(self._closing.get(position, position) + 1, stop)
            following = self._tokens[after].text if after < stop else ""
            if token == ";" or (token == ":" and head in (["public"], ["private"], ["protected"])):
                return head, function, body, after
            if token == "template" and following == "<":
                position = self._past_angles(after, stop)
                continue
            if token == "(" and body < 0 and not function and _may_be_function(head):
                function = "operator" if "operator" in head else _last_name(head)
                if len(head) == 1 and head[0].isupper() and self._ends_line(after) and following not in ("{", ";", ":"):
                    return head, function, body, after  # a macro with no semicolon
            if token == "{" and not (function and following in (",", "{")):  # those follow a member's initialiser
                if function or _is_scope(head):
                    return head, function, position, after
                body = position if body < 0 else body
            if body < 0:
                head.append(token)
            position = after
        return head, function, body, position

    def _ends_line(self, after: int) -> bool:
        return after == len(self._tokens) or "\n" in self.text[self._tokens[after - 1].end : self._tokens[after].start]

    def _past_angles(self, position: int, stop: int) -> int:
        depth = 0
        while position < stop:
            depth += {"<": 1, ">": -1}.get(self._tokens[position].text, 0)
            position = self._closing.get(position, position) + 1
            if not depth:
                break
        return min(position, stop)

    def without(self, unwanted: list[Declaration]) -> str:
        """Lines keep their numbers, and directives stay."""
        characters = list(self.text)
        for declaration in unwanted:
            characters[declaration.start : declaration.end] = re.sub(r"[^\n]", " ", self.source_of(declaration))
        for directive in self.directives:
            characters[directive.start : directive.end] = directive.text
        return "".join(characters)

    def source_of(self, declaration: Declaration) -> str:
        return self.text[declaration.start : declaration.end]


def _is_scope(head: list[str]) -> bool:
    return "namespace" in head[:2] or head == ["extern", '"C"']


def _may_be_function(head: list[str]) -> bool:
    if not head or head[-1] in _ATTRIBUTES or (head[0] in _TYPE_WORDS and len(head) < 3):
        return False
    return "operator" in head or ("=" not in head[head.index(">") if ">" in head else 0 :] and head[0] != "typedef")


def _last_name(head: list[str]) -> str:
    """Skips the arguments of a specialisation, as in `scale<float>`."""
    depth = 0
    for token in reversed(head):
        depth += {">": 1, "<": -1}.get(token, 0)
        if not depth and token.isidentifier():
            return token
    return ""
