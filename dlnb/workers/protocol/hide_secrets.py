"""Keeps secrets out of text that is logged or shown."""

import re
from collections.abc import Mapping

_SECRET = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")


class SecretMask:
    def __init__(self, env: Mapping[str, str]) -> None:
        """Hides only values that look secret. Hiding the value of MODE=training would blot out an ordinary word."""
        found = [value for name, value in env.items() if _SECRET.search(name) and not value.isdigit()]
        found += [login for value in env.values() for login in _LOGIN.findall(value)]
        self._secrets = sorted((each for each in found if len(each) >= 6), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def undecided(self, text: str) -> int:
        """How many characters at the end may be the beginning of a secret."""
        sizes = (size for secret in self._secrets for size in range(1, len(secret)) if text.endswith(secret[:size]))
        return max(sizes, default=0)


def without_logins(text: str) -> str:
    return _LOGIN.sub("***", text)
