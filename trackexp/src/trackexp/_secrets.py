"""Keeping tokens, passwords and secret keys out of what a run stores."""

import re
from collections.abc import Iterable
from typing import Any

MASK = "***"
_SURE = re.compile(
    r"(pass(word|wd|phrase)|secret|authorization|^token"
    r"|(api|access|secret|private|auth|account|license|wandb)_?key"
    r"|(api|access|secret|private|auth|bearer|refresh|session|hf|hub|github)_?token)$"
)
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*""")
_IN_URL = re.compile(  # What stands before the secret, and the secret.
    r"(://[^/\s:@]*:|https?://(?=[\w-]{16,}@))([^/\s]+)(?=@)"
    r"|([?&][\w-]*(?:token|password|secret|api_?key|signature)=)([^&\s]+)",
    re.IGNORECASE,
)
_LONG_AND_PLAIN = re.compile(r"[\w.+/=~-]{16,}")


def _normal(name: str) -> str:
    """In lower case, and without an ending that names the same thing, as in `password2`."""
    name = re.sub(r"[\W_]+", "_", name.rpartition(".")[2]).strip("_").lower()
    return re.sub(r"_?(\d+|value|(?<=key_)base)$", "", name)


def _is_sure(name: str) -> bool:
    return any(_SURE.search(_normal(form)) for form in (name, name.replace(".", "_")))


def _is_likely(name: str) -> bool:
    """`neptune_token` is a secret, but `pad_token` is a piece of text."""
    return _is_sure(name) or bool(
        re.search(r"(token|credentials?|(^|_)(pass|pwd|auth))$", _normal(name))
    )


class Masker:
    """Masks one run's secrets, and remembers them in case an error message repeats one."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def command(self, arguments: Iterable[Any]) -> list[str]:
        """Masks `--token X`, `--token=X` and `token=X`, also inside an argument."""
        masked, previous = [], ""
        for argument in map(str, arguments):
            follows_flag = re.fullmatch(r"--?[\w.-]+", previous) and _is_likely(previous)
            if follows_flag and not argument.startswith("--"):
                masked.append(self._hide(argument))
            else:
                masked.append(self._line(argument))
            previous = argument
        return masked

    def values(self, value: Any, name: str = "") -> Any:
        """Masks the text under secret names in a config or a note, as JSON holds them."""
        if isinstance(value, dict):
            return {key: self.values(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [self.values(item, name) for item in value]
        if not isinstance(value, str) or not value:
            return value
        if _is_sure(name) or (_is_likely(name) and _LONG_AND_PLAIN.fullmatch(value)):
            return self._hide(value)
        return self._urls(value)

    def message(self, text: str) -> str:
        for secret in sorted(self._seen, key=len, reverse=True):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, text)
        return self._urls(text)

    def _line(self, text: str) -> str:
        """Where a secret ends inside an argument cannot be known, so the rest of its line goes."""
        text = self._urls(text)
        for match in _ASSIGNMENT.finditer(text):
            if _is_likely(match[1]):
                secret, newline, rest = text[match.end() :].partition("\n")
                return text[: match.end()] + self._hide(secret) + newline + self._line(rest)
        return text

    def _urls(self, text: str) -> str:
        return _IN_URL.sub(lambda m: (m[1] or m[3]) + self._hide(m[2] or m[4]), text)

    def _hide(self, secret: str) -> str:
        if secret:
            self._seen.add(secret)
        return MASK
