"""A store's options and its URL's login and query, with the secrets among them kept out of pickles.

A pickle may end up in a checkpoint, so it holds the options that are known to be no secret, and a
random ticket for the rest. The ticket is good in this process, its forks and its Ray job. What
`multiprocessing` sends to another process, and what is pickled while `sending_secrets`, is whole.
"""

import contextlib
import dataclasses
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

from shardkit.storage import ray_job
from shardkit.storage.urls import WEB, Url

# Without these, a request goes to the same address, with the environment's credentials or none.
_CREDENTIALS = {
    *("key", "secret", "token", "username", "password", "passphrase", "account_key", "sas_token"),
    *("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "client_secret"),
    *("SSECustomerKey", "headers", "cookies", "auth", "params", "proxy_auth", "proxy_headers"),
}
_SETTINGS = {
    *("profile", "profile_name", "region_name", "signature_version", "addressing_style", "mode"),
    *("verify", "ACL", "ServerSideEncryption", "SSEKMSKeyId", "StorageClass", "RequestPayer"),
    *("project", "access", "consistency", "default_location", "requester_pays", "account_name"),
    *("default_cache_type", "host", "user_agent", "user_agent_extra"),
}
_ADDRESSES = {"endpoint_url", "endpoint", "proxy", *WEB}  # the last as keys of botocore's `proxies`
_GCS_METHODS = ("anon", "google_default", "cache", "cloud", "browser")  # as values of `token`

_SENDING = ContextVar("sending_secrets", default=False)


@contextlib.contextmanager
def sending_secrets() -> Iterator[None]:
    """For a worker of our own. What is pickled meanwhile must not be stored."""
    token = _SENDING.set(True)
    try:
        yield
    finally:
        _SENDING.reset(token)


@dataclass(frozen=True, repr=False)
class Access:
    options: Mapping[str, Any]
    login: str = ""
    query: str = ""
    scheme: str = ""
    # Of one that was loaded where its ticket is no good:
    withheld: tuple[str, ...] = ()  # the names of what it lacks
    usable: bool = True  # False if that may have told where to connect
    ticket: str = field(default_factory=lambda: secrets.token_hex(16), compare=False)

    @classmethod
    def of(cls, url: Url, options: Mapping[str, Any]) -> Self:
        return cls(options, url.login, url.query, url.scheme)

    @property
    def lack(self) -> str:
        return (
            "This copy comes from a pickle, which leaves out what may be secret "
            f"({', '.join(self.withheld)}). Open the dataset again with those"
        )

    def scrub(self, message: str) -> str:
        """Another library's message, which may quote an option."""
        for _, value in _divide(self.options)[1]:
            for word in sorted(_words(value), key=len, reverse=True):
                message = message.replace(word, "...")
        return message

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if _SENDING.get():
            return _whole(self)
        public = self._without_secrets()
        if public.withheld == self.withheld:
            return _whole(self)
        # Equal ones share a ticket, so that opening a dataset again and again costs no memory.
        known = next((each for each in list(_BY_TICKET.values()) if each == self), self)
        _BY_TICKET[known.ticket] = known
        public = dataclasses.replace(public, ticket=known.ticket)
        return _redeem, (public, ray_job.deposit(known.ticket, vars(known)))

    def _without_secrets(self) -> "Access":
        options, hidden = _divide(self.options)
        names = [name for name, _ in hidden]
        usable = self.usable and all(name in _CREDENTIALS | _ADDRESSES for name in names)
        for name, value in ("the URL's login", self.login), ("the URL's query", self.query):
            if value:
                names.append(name)
                usable &= self.scheme in WEB
        withheld = tuple(dict.fromkeys([*self.withheld, *names]))
        return Access(options, "", "", self.scheme, withheld, usable, self.ticket)


_BY_TICKET: dict[str, Access] = {}


def _whole(access: Access) -> tuple[Any, ...]:
    return Access, tuple(vars(access).values())


ForkingPickler.register(Access, _whole)


def _redeem(public: Access, receipt: ray_job.Receipt | None) -> Access:
    if public.ticket not in _BY_TICKET and (values := ray_job.collect(receipt)):
        _BY_TICKET[public.ticket] = Access(**values)
    return _BY_TICKET.get(public.ticket, public)


def _divide(options: Mapping[str, Any]) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """What is known to be no secret, and the names and values of all else."""
    public: dict[str, Any] = {}
    hidden: list[tuple[str, Any]] = []
    for name, value in options.items():
        text = isinstance(value, str | os.PathLike)
        if value is None or (name == "token" and text and _names_a_token(value)):
            public[name] = value
        elif name in _CREDENTIALS:
            hidden.append((name, value))
        elif isinstance(value, Mapping):
            public[name], within = _divide(value)
            hidden += within
        elif name in _ADDRESSES:
            public[name] = re.sub(r"^(\w+://)?.*@|\?.*", r"\1", str(value), flags=re.DOTALL)
            if public[name] != str(value):
                hidden.append((name, re.findall(r"[^:/]*(?=@)|(?<=\?).*", str(value))))
        elif isinstance(value, int | float) or (name in _SETTINGS and text):
            public[name] = value
        else:
            hidden.append((name, value))
    return public, hidden


def _names_a_token(value: Any) -> bool:
    return value in _GCS_METHODS or os.path.isfile(value)


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from _words(each)
    elif isinstance(value, bytes):
        yield from _words(value.decode(errors="replace"))
    elif isinstance(value, str | int):
        yield from (word for word in str(value).split() if len(word) > 3)
