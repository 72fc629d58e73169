"""Turns a magic's line into a function's arguments."""

import ast
import builtins
import keyword
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dlnb.core.errors import BadValue, suggest
from dlnb.ui.magics.split_words import split_words

_SWITCH = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
_DEVICES = re.compile(r"(cpu|cuda|mps|xpu|gpu)(:\d+)?(\s*,\s*[\w:]+)*")
_WORD = re.compile(r"([^\W\d]\w*)(-\w+)*")  # A cluster is named like g5-2xlarge.
_NAMES = re.compile(r"(?!\d+\s*(,|$))\w+(\.\w+)*(\s*,\s*\w+(\.\w+)*)*")


@dataclass(frozen=True)
class Flag:
    """How a value is read, by `kind`:

    value    an expression in the notebook's namespace, or one of `choices`
    named    the same, but a word that is no variable stands for itself
    devices  the same as value, or names such as cuda:0,cuda:1
    names    the same as value, or paths of modules such as encoder.layers.2,head
    literal  the text itself, with {expression} computed
    several  a list of variables' names, parted by commas or spaces. The flag may be repeated
    switch   nothing, on or off; `--no-NAME` turns it off
    """

    keyword: str
    kind: Literal["value", "named", "devices", "names", "literal", "several", "switch"]
    placeholder: str
    help: str
    choices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "--" + self.keyword.replace("_", "-")


def parse(
    line: str, positionals: Sequence[str], flags: Sequence[Flag], namespace: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The whole line is checked before any of it is evaluated."""
    positional, texts = _assign(split_words(line), len(positionals), flags)
    if len(positional) < len(positionals):
        raise BadValue(f"{positionals[len(positional)]} is missing.")
    if len(positionals) == 1 and _is_expression(" ".join(positional)):
        positional = [" ".join(positional)]
    if len(positional) > len(positionals):
        extra = positional[len(positionals)]
        hint = suggest("--" + re.split("=", extra)[0].lstrip("-"), (flag.name for flag in flags))
        raise BadValue(f"{extra} is one word too many.{hint or ' Put brackets around an expression with spaces.'}")
    scope = dict(namespace)
    args = [_evaluate(text, name, scope) for text, name in zip(positional, positionals, strict=True)]
    return args, {flag.keyword: _read(flag, text, scope) for flag, text in texts.items()}


def constants(line: str, flags: Sequence[Flag], variables: Container[str]) -> dict[str, Any]:
    """Checks a line of flags, and returns the values that are constants. `variables` are names that may be defined."""
    positional, texts = _assign(split_words(line), 0, flags)
    if positional:
        raise BadValue(f"{positional[0]} is one word too many. Above a cell, the line takes only flags.")
    plain = {flag: text for flag, text in texts.items() if text.isdigit() or flag.kind == "literal"}
    switches = ((flag, text) for flag, text in texts.items() if flag.kind == "switch" and text.isidentifier())
    plain |= {flag: text for flag, text in switches if text not in variables}
    return {flag.keyword: _read(flag, text, {}) for flag, text in plain.items() if "{" not in text}


def is_variable(name: Any) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


def _assign(rest: list[str], positionals: int, flags: Sequence[Flag]) -> tuple[list[str], dict[Flag, str]]:
    known = {flag.name: flag for flag in flags}
    positional: list[str] = []
    texts: dict[Flag, str] = {}
    while rest:
        word = rest.pop(0)
        if not _is_flag(word):
            positional.append(word)
            continue
        name, equals, text = word.partition("=")
        name = name.replace("_", "-")
        negated = known.get(name.replace("--no-", "--", 1)) if name.startswith("--no-") else None
        flag = negated if negated and negated.kind == "switch" and not equals else known.get(name)
        if flag is None and name in ("--help", "-h"):
            raise BadValue(f"There is no flag {name}. For help, put ? after the magic's name.")
        if flag is None:
            hint = suggest("--" + name.lstrip("-\N{EM DASH}\N{EN DASH}"), known)
            raise BadValue(f"There is no flag {name}.{hint}")
        if flag in texts and flag.kind != "several":
            raise BadValue(f"{flag.name} is given twice. Keep one.")
        following = next((index for index, later in enumerate(rest) if _is_flag(later)), len(rest))
        if flag is negated:
            text = "off"
        elif flag.kind == "switch" and not equals:
            given = following and (rest[0].lower() in (*_SWITCH, *flag.choices) or len(positional) >= positionals)
            text = rest.pop(0) if given else "on"
        elif not equals and following:
            # An expression with spaces, such as a lambda, runs up to the next flag.
            count = following - max(0, positionals - len(positional))
            spaced = " ".join(rest[:count])
            if flag.kind == "literal":  # Only a size or a duration has a space, before its unit.
                is_one_value = bool(re.fullmatch(r"[\d.]+ [a-zA-Z]{1,7}", spaced))
            else:
                is_one_value = _is_expression(spaced) or any(each.fullmatch(spaced) for each in (_DEVICES, _NAMES))
            count = max(1, count) if is_one_value or flag.kind == "several" else 1
            text, rest = " ".join(rest[:count]), rest[count:]
        if not text:
            raise BadValue(f"{flag.name} needs a value: {flag.name} {flag.placeholder}")
        texts[flag] = f"{texts[flag]} {text}" if flag in texts else text
    return positional, texts


def _is_flag(word: str) -> bool:
    return re.match("(--|[\N{EM DASH}\N{EN DASH}])[a-zA-Z]|-[a-z]{2,}[a-z-]*$|-[a-z]$", word) is not None


def _is_expression(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return True


def _is_dict(text: str) -> bool:
    return _is_expression(text) and isinstance(ast.parse(text, mode="eval").body, ast.Dict | ast.DictComp)


def _gives_balance(text: str, scope: dict[str, Any]) -> bool:
    """Whether `text` is a variable that holds a balance. If it holds a module, as `decoder` may, it is a name."""
    try:
        value = eval(text, scope)
    except Exception:
        return False
    return all(isinstance(item, int | str) for item in (value if isinstance(value, list | tuple) else [value]))


def _read(flag: Flag, text: str, scope: dict[str, Any]) -> Any:
    if flag.kind == "switch" and text.lower() in _SWITCH:
        return _SWITCH[text.lower()]
    if flag.kind == "several":
        names = text.replace(",", " ").split()
        if wrong := [name for name in names if not is_variable(name)]:
            raise BadValue(f"{flag.name} takes variables' names; got {wrong[0]}.")
        return names
    if flag.kind == "literal" or (text.startswith("{") and not _is_dict(text)):
        return _literal(text, flag.name, scope)
    if flag.kind == "names" and _NAMES.fullmatch(text) and not _gives_balance(text, scope):
        return text
    if text not in scope:
        itself = flag.kind == "named" and (word := _WORD.fullmatch(text)) and word[1] not in (*scope, "None")
        if itself or text in flag.choices or (flag.kind == "devices" and _DEVICES.fullmatch(text)):
            return text
        if flag.kind == "switch" and text.isidentifier():
            choices = flag.choices or ("on", "off")
            raise BadValue(f"{flag.name} takes {', '.join(choices)} or a variable; got {text}.{suggest(text, choices)}")
    return _evaluate(text, flag.name, scope, flag.choices)


def _literal(text: str, what: str, scope: dict[str, Any]) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if text.startswith("{") and text.endswith("}") and _is_expression(text[1:-1].strip()):
        return _evaluate(text[1:-1].strip(), what, scope)

    def computed(match: re.Match[str]) -> str:
        expression, colon, spec = match[1].rpartition(":")
        if not colon or _is_expression(match[1]):
            expression, spec = match[1], ""
        return format(_evaluate(expression.strip(), what, scope), spec)

    return re.sub(r"\{([^{}]+)\}", computed, text)


def _evaluate(text: str, what: str, scope: dict[str, Any], choices: Sequence[str] = ()) -> Any:
    if not _is_expression(text):
        raise BadValue(f"{what} is not a Python expression: {text}")
    try:
        return eval(compile(text, f"<{what}>", "eval"), scope)
    except NameError as error:
        # A NameError from deeper than the expression itself is a bug in the user's code, so keep its traceback.
        trace = error.__traceback__
        if not (error.name and trace and trace.tb_next and trace.tb_next.tb_next is None):
            raise
        variables = (name for name in scope if name[0] != "_" and name not in vars(builtins))
        hint = suggest(error.name, [*choices, *variables])
        raise BadValue(f"{what}: {error.name} is not defined.{hint or ' Run the cell that defines it.'}") from None
