"""Cuts a magic's line into words. Brackets and quotes hold a word together."""

from dlnb.core.errors import BadValue

_CLOSING = {"(": ")", "[": "]", "{": "}"}


def split_words(line: str) -> list[str]:
    found: list[str] = []
    word, quote, escaped = "", "", False
    open_brackets: list[str] = []
    for char in line:
        if quote:
            if char == quote and not escaped:
                quote = ""
            escaped = char == "\\" and not escaped
        elif char in "'\"":
            quote = char
        elif char in _CLOSING:
            open_brackets.append(_CLOSING[char])
        elif open_brackets:
            if char == open_brackets[-1]:
                open_brackets.pop()
        elif char == "#" and not word:
            break
        elif char.isspace():
            found.append(word)
            word = ""
            continue
        word += char
    if quote or open_brackets:
        raise BadValue(f"A closing {quote or open_brackets[-1]} is missing in: {word}")
    return [word for word in (*found, word) if word]
