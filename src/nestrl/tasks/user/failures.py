"""Whose fault a tool's error is, and how to repeat a tool's words without the user's secrets."""

import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from nestrl.types.strict import with_texts

_SECRET_NAME = re.compile(r"key|token|secret|passw|auth|credential|bearer", re.IGNORECASE)
_OUTAGE_NAME = re.compile(r"Connect|Timeout|Transport|Operational|Unavailable|RateLimit|SSL")
_OUTAGE_CLASSES = ("URLError", "gaierror", "IncompleteRead", "BadStatusLine")
# Refused credentials are no fault of the student's either.
_OUTAGE_STATUSES = (401, 403, 407, 408, 429)
_MIN_SECRET = 6


def http_status(error: BaseException) -> int | None:
    """The error's HTTP status, as urllib, requests, httpx, aiohttp and most SDKs report it."""
    for link in _chain(error):
        for owner in (link, getattr(link, "response", None)):
            for name in ("status_code", "status"):
                if isinstance(status := getattr(owner, name, None), int) and 400 <= status < 600:
                    return status
    return None


def is_outage(error: BaseException) -> bool:
    if status := http_status(error):
        return status >= 500 or status in _OUTAGE_STATUSES
    names = [kind.__name__ for link in _chain(error) for kind in type(link).__mro__]
    frames = traceback.extract_tb(error.__traceback__)
    lacks_variable = isinstance(error, KeyError) and frames[-1].filename.endswith(("os>", "/os.py"))
    return lacks_variable or any(_OUTAGE_NAME.search(n) or n in _OUTAGE_CLASSES for n in names)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


class Secrets:
    def __init__(self) -> None:
        self._named: set[str] = set()
        self._likely: set[str] = set()

    def add_named(self, variables: Mapping[str, Any]) -> None:
        """Add the values of variables with names such as API_TOKEN, and of such keys in a dict."""
        for name, value in variables.items():
            pairs = value.items() if isinstance(value, dict) else [(name, value)]
            for key, text in pairs:
                if isinstance(text, str) and _SECRET_NAME.search(str(key)):
                    secret = text.removeprefix("Bearer ").strip()
                    # A plain word, as under SORT_KEY, would be hidden all over the results.
                    if len(secret) >= (16 if secret.isalpha() else _MIN_SECRET):
                        self._named |= {secret, quote(secret, safe="")}

    def add_literals(self, source: str) -> None:
        """Add the file's long runs of letters and digits. One may be a token under any name."""
        self._likely |= set(re.findall(r"(?=[\w-]*\d)(?=[\w-]*[^\W\d])[\w-]{12,}", source))

    def hidden(self, value: Any) -> Any:
        return with_texts(value, lambda text: _without(text, self._named))

    def hidden_in_error(self, text: str) -> str:
        addresses_cut = re.sub(r"(?<=://)[^\s/]*@|\?\w+=[^\s'\"]*", "", text)
        return _without(addresses_cut, self._named | self._likely)


def _without(text: str, secrets: set[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return text
