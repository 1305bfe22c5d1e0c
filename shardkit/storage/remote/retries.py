"""Which failed requests are tried again, and the others' causes in words that are safe to show.

The retries are ours so that a read carries on from the last byte that arrived. With three answers
cut in half, a 16 MiB range still moved 16 MiB. fsspec's HTTP client raised at the first cut, as it
did at a 503, and returned half the bytes without an error when the server sent a short range.
"""

import contextlib
import email.utils
import errno
import http.client
import random
import re
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from shardkit.errors import ShardkitError, warn
from shardkit.storage import waiting
from shardkit.storage.store import ShortRead, Unavailable
from shardkit.storage.urls import Url

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 15.0
_NOTABLE_WAIT, _LONGEST_WAIT = 10, 600  # that a server asks for
_RETRIES_AT_FIRST_CONTACT = 2  # a server that has never answered is most likely misspelt
_JITTER = random.SystemRandom()  # unlike on all ranks, and leaves the caller's generator alone

# All that botocore, s3fs and huggingface_hub try again; S3's conflicts; and Cloudflare's 52x.
PASSING_STATUSES = (408, 409, 429, 500, 502, 503, 504, 509, *range(520, 525))
_PASSING_CODES = re.compile(
    r".*Throttl.*|.*(Limit|Throughput)Exceeded.*|SlowDown|TooManyRequestsException"
    r"|RequestTimeout(Exception)?|PriorRequestNotComplete|TransactionInProgressException"
    r"|BadDigest|XAmzContentSHA256Mismatch|InternalError|IDPCommunicationError"
)
_EXPIRED = ("ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired")
_NO_CREDENTIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError")
_UNREACHABLE = ("ClientConnectorError", "EndpointConnectionError")
_MISUSE = (ValueError, TypeError, NotImplementedError, ssl.SSLCertVerificationError)
_WRONG_OPTIONS = ("ParamValidationError", "ProfileNotFound")


class Retries:
    def __init__(self, limit: float) -> None:
        self._limit, self.answered, self._warned = limit, False, False

    def run(
        self,
        attempt: Callable[[], T],
        url: Url,
        seconds: float,
        *,
        renew: Callable[[], bool],
        progress: Callable[[], int],
        scrub: Callable[[str], str],
    ) -> T:
        """`renew` says whether credentials are new. A rise of `progress` resets the count."""
        retry, reached = 0, progress()
        while True:
            try:
                result = attempt()
                self.answered = True
                return result
            except (ShardkitError, Unavailable):
                raise
            except Exception as error:
                failure = _understand(error, seconds, lambda text: url.scrub(scrub(text)))
            denied = isinstance(failure.error, PermissionError)
            if renew() and denied and retry <= self._limit:
                retry += 1
                continue
            if not failure.passing:
                raise failure.error  # outside the handler: the library's error may quote a secret
            if advanced := progress() > reached:
                retry, reached, self.answered = 0, progress(), True
            misspelt = failure.unreachable and not self.answered
            if retry >= self._limit or (misspelt and retry >= _RETRIES_AT_FIRST_CONTACT):
                break
            if not advanced:
                pause = min(_FIRST_PAUSE * 2 ** min(retry, 16), _LONGEST_PAUSE)
                waiting.pause(self._asked_wait(failure, url) + pause * _JITTER.uniform(0.5, 1.5))
            retry += 1
        if denied:
            raise failure.error
        tries = "one try" if not retry else f"{retry + 1} tries"
        raise Unavailable(f"{failure.error} ({tries}). Check the address and the network")

    def _asked_wait(self, failure: "_Failure", url: Url) -> float:
        news = f"{failure.error}, and asks for a wait of {failure.wait:,.0f} s"
        if failure.wait > _LONGEST_WAIT:
            raise Unavailable(f"{news}. Try again then")
        if failure.wait >= _NOTABLE_WAIT and not self._warned:
            self._warned = True
            warn(f"{url}: {news}. Waiting.")
        return failure.wait


@dataclass(frozen=True)
class _Failure:
    error: OSError
    passing: bool = False  # worth another try
    unreachable: bool = False  # no server answered at all
    wait: float = 0  # the seconds that the server asks for


@dataclass(frozen=True)
class _Answer:
    status: int = 0
    code: str = ""  # S3's name for the error
    headers: Mapping[str, str] = field(default_factory=dict)


def _understand(error: Exception, timeout: float, scrub: Callable[[str], str]) -> _Failure:
    if isinstance(error, ShortRead):
        return _Failure(ShortRead(error.end))
    chain = list(_causes(error))
    kinds = {kind.__name__ for each in chain for kind in type(each).__mro__}
    found = next(filter(None, map(_answer, chain)), _Answer())
    status, code = found.status, found.code
    answer = " ".join(
        filter(None, ["HTTP", str(status), code or http.client.responses.get(status)])
    )
    if status == 404 or isinstance(error, FileNotFoundError):
        what = "there is no such bucket" if code == "NoSuchBucket" else "there is no such file"
        return _Failure(FileNotFoundError(errno.ENOENT, what))
    if status in PASSING_STATUSES or _PASSING_CODES.fullmatch(code):
        wait = asked_wait(found.status, found.headers)
        return _Failure(OSError(f"the server answers {answer}"), passing=True, wait=wait)
    if code in _EXPIRED:  # whatever renews them may be a little late
        expired = PermissionError(errno.EACCES, f"the credentials have expired ({answer})")
        return _Failure(expired, passing=True)
    if status == 412 or isinstance(error, FileExistsError):
        return _Failure(FileExistsError(errno.EEXIST, "it exists already"))
    if status == 501:
        return _Failure(Unsupported(f"the server answers {answer}"))
    if status == 416:
        return _Failure(OutOfRange())
    if kinds.intersection(_NO_CREDENTIALS):
        return _denied("no credentials were found; a public bucket needs the option anon=true")
    refused = status in (401, 403) or code == "InvalidToken" or "Forbidden" in str(error)[:9]
    if refused or isinstance(error, PermissionError):
        detail = f" ({answer})" if status else ""
        return _denied(f"access is denied{detail}; check the credentials and the path")
    if status:
        return _Failure(OSError(f"the server answers {answer}"))
    if isinstance(error, TimeoutError):
        return _Failure(TimeoutError(f"the server sent nothing for {timeout:g} s"), passing=True)
    text = scrub(str(error)).rstrip(".") or type(error).__name__
    if any(isinstance(each, _MISUSE) for each in chain) or kinds.intersection(_WRONG_OPTIONS):
        return _Failure(OSError(f"{text}; check the URL and the storage options"))
    return _Failure(ConnectionError(text), True, bool(kinds.intersection(_UNREACHABLE)))


def asked_wait(status: int, headers: Mapping[str, str]) -> float:
    """The longest wait that the headers ask for, in seconds. Malformed ones count as none."""
    named = {name.lower(): value.strip() for name, value in headers.items()}
    after, waits = named.get("retry-after", ""), [0.0]
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        waits.append(float(after))
    elif (until := _date(after)) is not None:  # by the server's clock, if it tells
        waits.append(until - (_date(named.get("date", "")) or time.time()))
    if re.fullmatch(r"[0-9]+", milliseconds := named.get("x-amz-retry-after", "")):
        waits.append(float(milliseconds) / 1000)
    if status == 429:  # the hub's `"resolvers";r=0;t=55`: none remain for 55 s, rounded down
        spent = re.findall(r";r=0;t=([0-9]+)", named.get("ratelimit", "").replace(" ", ""))
        waits += [float(seconds) + 1 for seconds in spent]
    return max(waits)


def _date(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if parts := email.utils.parsedate_tz(text):
            return float(email.utils.mktime_tz(parts))
    return None


class OutOfRange(OSError):
    """The range starts beyond the file's end."""


class Unsupported(OSError):
    """The server lacks a feature."""


def _denied(text: str) -> _Failure:
    return _Failure(PermissionError(errno.EACCES, text))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _answer(error: BaseException) -> _Answer | None:
    """What the server said, wherever botocore, gcsfs or aiohttp put it."""
    response = getattr(error, "response", None)
    if isinstance(response, dict) and "ResponseMetadata" in response:
        code, about = str(response.get("Error", {}).get("Code", "")), response["ResponseMetadata"]
        code = code if code.isalnum() and not code.isdigit() else ""
        return _Answer(about.get("HTTPStatusCode", 0), code, about.get("HTTPHeaders", {}))
    # aiohttp gives 400 to an answer that it cannot parse, as on a broken connection.
    if "aiohttp" in type(error).__module__ and type(error).__name__ != "ClientHttpProxyError":
        return None
    for name in ("status", "code"):
        status = vars(error).get(name)
        if isinstance(status, int) and status >= 300:
            return _Answer(status, "", vars(error).get("headers") or {})
    return None
