"""Reading from servers that throttle, cut, drip, redirect, expire credentials or need a proxy."""

import base64
import json
import math
import pickle
import random
import re
import threading
import time
from datetime import datetime
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.pictures import write_dataset
from support.servers import (
    Front,
    deaf_address,
    files,
    forward,
    gcs_server,
    in_turn,
    s3_error,
    s3_server,
)

from shardkit import DataError, Dataset, Reader, ShardkitWarning
from shardkit.storage import LocalStore, open_store, waiting
from shardkit.storage.remote.retries import asked_wait
from shardkit.storage.store import Unavailable

DATA = random.Random(0).randbytes(600_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_dataset(tmp_path_factory.mktemp("web") / "set", [20, 12])
    (folder / "data").write_bytes(DATA)
    return folder


@pytest.fixture(scope="module")
def buckets(folder):
    with s3_server() as s3, gcs_server() as gcs:
        made = {"s3": s3(), "gs": gcs()}
        for bucket in made.values():
            bucket.upload(folder, "set")
        yield made


@pytest.fixture
def web(folder):
    with Front(files(folder.parent)) as front:
        yield front


@pytest.fixture(params=["http", "s3", "gs"])
def served(request, web, buckets):
    """A server that can be made to fail, the dataset's URL, and its options."""
    if bucket := buckets.get(request.param):
        with Front(forward(bucket.port)) as front:
            yield front, f"{bucket.url}/set", bucket.through(front)
    else:
        yield web, f"{web.url}/set", {}


only_s3 = pytest.mark.parametrize("served", ["s3"], indirect=True)


@pytest.fixture
def pauses(monkeypatch):
    """Pauses are noted, and take no time."""
    noted, pause = [], waiting.pause
    monkeypatch.setattr(waiting, "pause", lambda s: noted.append(s) if s else pause(0))
    return noted


def indices(location, **options):
    with Reader(location, 1, buffer_bytes=300_000, **options) as reader:
        return [int(batch.indices[0]) for batch in reader]


def await_end_of(threads):
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()


def threads_called(name):
    return [thread for thread in threading.enumerate() if thread.name == f"shardkit-{name}"]


def test_retry_after_is_waited_out(served, pauses):
    front, url, options = served
    front.fault = in_turn(*[(429, {"Retry-After": "55"}, b"")] * 2)
    with pytest.warns(ShardkitWarning, match="429.*wait of 55 s") as caught:
        assert indices(url, storage_options=options) == list(range(32))
    assert [int(seconds) for seconds in pauses] == [55, 55]
    assert sum(each.category is ShardkitWarning for each in caught) == 1


@pytest.mark.parametrize("served", ["s3", "gs"], indirect=True)
def test_retry_after_holds_for_writing_and_listing(served, pauses):
    front, url, options = served
    store = open_store(f"{url}-written", options)
    steps = [
        lambda: store.put("a", b"one"),
        lambda: store.transfer("a", store, "b"),
        lambda: store.remove("a"),
        store.entries,
        lambda: store.get("b"),
    ]
    results = []
    for step in steps:
        front.fault = in_turn((429, {"Retry-After": "7"}, b""))
        results.append(step())
    assert results[-2:] == [{"b": 3}, b"one"]
    assert [int(seconds) for seconds in pauses] == [7] * len(steps)


def test_a_wait_of_hours_is_an_error_at_once(web, pauses):
    web.fault = lambda *_: (503, {"Retry-After": "7200"}, b"")
    with pytest.raises(DataError, match=r"manifest\.json.*503.*wait of 7,200 s"):
        Dataset(f"{web.url}/set")
    assert (len(web.requests), pauses) == (1, [])


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (503, {"retry-after": " 7 "}, 7),
        (503, {"Retry-After": "Fri, 01 Jan 2010 00:01:00 GMT", "Date": "1 Jan 2010 00:00 GMT"}, 60),
        (503, {"Retry-After": "Fri, 01 Jan 2010 00:01:00 GMT"}, 0),
        (503, {"x-amz-retry-after": "1500"}, 1.5),
        (429, {"RateLimit": '"resolvers";r=0;t=55'}, 56),
        (429, {"RateLimit": '"resolvers"; r=3; t=55', "Retry-After": "2"}, 2),
        (503, {"RateLimit": '"resolvers";r=0;t=55'}, 0),
        *[(429, {"Retry-After": text}, 0) for text in ("-5", "nan", "inf", "soon", "")],
    ],
)
def test_each_way_to_ask_for_a_wait(status, headers, seconds):
    assert asked_wait(status, headers) == seconds


_HEADER_WORDS = ["Fri,", "31", "Feb", "0", "9" * 30, "23:61:00", "-", "+9999", ";r=0;t=", ".", " "]


@pytest.mark.fuzz
@given(
    st.dictionaries(
        st.sampled_from(["Retry-After", "Date", "RateLimit", "x-amz-retry-after"]),
        st.text() | st.lists(st.sampled_from(_HEADER_WORDS)).map(" ".join),
    )
)
def test_no_other_header_shortens_or_spoils_a_wait(headers):
    assert 7 <= asked_wait(429, headers | {"Retry-After": "7"}) < math.inf
    assert 1.5 <= asked_wait(429, headers | {"x-amz-retry-after": "1500"}) < math.inf
    without_digits = {name: re.sub(r"\d", "", value) for name, value in headers.items()}
    assert asked_wait(429, without_digits) == 0


@only_s3
def test_all_that_botocore_tries_again_is_tried_again(served, pauses):
    from botocore.loaders import Loader
    from botocore.retries.standard import ThrottledRetryableChecker, TransientRetryableChecker

    codes = ThrottledRetryableChecker._THROTTLED_ERROR_CODES
    codes = [*codes, *TransientRetryableChecker._TRANSIENT_ERROR_CODES, "XAmzContentSHA256Mismatch"]
    faults = [s3_error(400, code) for code in codes]
    legacy = Loader().load_data("_retry")
    rules = legacy["definitions"] | legacy["retry"]["s3"]["__default__"]["policies"]
    for answer in filter(None, (rule["applies_when"].get("response") for rule in rules.values())):
        faults.append(s3_error(answer["http_status_code"], answer.get("service_error_code", "X")))
    assert s3_error(509, "X") in faults and s3_error(400, "BadDigest") in faults
    front, url, options = served
    store = open_store(url, {**options, "max_retries": len(faults)})
    front.fault = in_turn(*faults)
    assert store.read("data", 5, 10) == DATA[5:15]
    assert len(pauses) == len(faults)
    front.fault = in_turn(s3_error(400, "InvalidArgument"))
    with pytest.raises(OSError, match="400 InvalidArgument"):
        store.read("data", 5, 10)


@only_s3
def test_throttling_is_known_though_an_answer_to_head_has_no_body(served, pauses):
    front, url, options = served
    front.fault = in_turn(*[s3_error(400, "ThrottlingException")] * 3)
    assert open_store(url, options).size("data") == len(DATA)


@pytest.mark.parametrize("most_bytes", [40_000, 100])
def test_progress_resets_the_count_of_tries(served, pauses, most_bytes):
    front, url, options = served
    front.most_bytes, size = most_bytes, 12 * most_bytes
    assert open_store(url, {**options, "max_retries": 1}).read("data", 7, size) == DATA[7:][:size]
    assert (len(front.requests), front.sent, pauses) == (12, size, [])


def test_cuts_without_progress_run_out_of_tries(web, pauses):
    web.most_bytes, web.fault = 100, lambda *_: "no ranges"
    with pytest.raises(Unavailable, match="9 tries"):
        open_store(f"{web.url}/set").read("data", 1000, 10)


@pytest.mark.parametrize("fault", ["drip", "hang", (429, {"Retry-After": "200"}, b"")], ids=str)
@pytest.mark.parametrize("name", ["manifest.json", "index.bin"])
@pytest.mark.filterwarnings("ignore::shardkit.ShardkitWarning")
def test_timeout_bounds_opening(web, name, fault):
    web.fault = lambda _, target: fault if name in target else None
    with pytest.raises(DataError, match=r"Opening http://127.*/set has been stuck for 0.3 s"):
        Reader(f"{web.url}/set?key=secret", 4, timeout=0.3)
    await_end_of(threads_called("open"))


def test_timeout_bounds_opening_in_a_bucket_and_from_a_dataset(served):
    front, url, options = served
    dataset = Dataset(url, storage_options=options)
    front.fault = lambda *_: "drip"
    for source, more in (url, {"storage_options": options}), (dataset, {}):
        with pytest.raises(DataError, match=f"Opening {url} has been stuck"):
            Reader(source, 4, timeout=0.2, **more)


def test_the_steps_of_opening_share_the_timeout(web):
    def slow_steps(method, target):  # the Dataset's first request, and the Reader's
        time.sleep(0.6 * (len(web.requests) in (1, requests_to_open + 1)))

    Dataset(f"{web.url}/set")
    requests_to_open, web.fault = len(web.requests), slow_steps
    web.requests.clear()
    with pytest.raises(DataError, match=r"stuck for 0\.9 s"):
        Reader(f"{web.url}/set", 4, timeout=0.9)


def test_timeout_bounds_opening_on_a_mount_that_hangs(folder, monkeypatch):
    mended = threading.Event()
    monkeypatch.setattr(LocalStore, "size", lambda *_: mended.wait() and 0)
    with pytest.raises(DataError, match=f"Opening {folder} has been stuck"):
        Reader(folder, 4, timeout=0.2)
    mended.set()
    await_end_of(threads_called("open"))


@pytest.mark.parametrize("fault", ["drip", (429, {"Retry-After": "200"}, b"")], ids=str)
@pytest.mark.filterwarnings("ignore::shardkit.ShardkitWarning")
def test_timeout_bounds_a_read_and_its_requests_end(web, fault):
    web.fault = lambda _, target: fault if "shard-" in target else None
    with pytest.raises(DataError, match=r"A read of shard .* has been stuck"):
        indices(Dataset(f"{web.url}/set"), timeout=0.5)
    await_end_of(threads_called("read"))


class Hub:
    """Redirects each file to a signed address on another server, as the Hugging Face hub does."""

    def __init__(self, root):
        self.signature, serve = "a%27b%2Fc%7e%2a+d%3D", files(root)

        def check(method, target, *rest):
            signed = target.endswith(f"?sig={self.signature}") and target.startswith("/%73et/")
            return serve(method, target, *rest) if signed else (403, {}, b"")

        def redirect(method, target, *_):
            path = urlsplit(target).path
            if path.startswith("/old/"):
                return 307, {"Location": path.replace("old", "%73et")}, b""
            return 302, {"Location": f"{self.cdn.url}{path}?sig={self.signature}"}, b""

        self.cdn, self.front = Front(check), Front(redirect)
        self.url = f"{self.front.url}/old"


@pytest.fixture
def hub(folder):
    hub = Hub(folder.parent)
    with hub.cdn, hub.front:
        yield hub


def test_a_signed_redirect_is_kept_as_sent_and_asked_for_once(hub):
    dataset = Dataset(hub.url)
    assert [dataset[number].index for number in range(32)] == list(range(32))
    assert len(hub.front.requests) == 2 * 4  # the manifest, the index and two shards
    assert hub.signature.encode() not in pickle.dumps(dataset)
    hub.signature = "renewed"
    assert indices(dataset) == list(range(32))
    hub.front.requests.clear()
    Dataset(hub.url)
    assert hub.front.requests[0][1] == "/old/manifest.json"


def test_credentials_do_not_follow_a_redirect_to_another_server(hub):
    headers = {"authorization": "Bearer x", "Cookie": "a=b", "X-Team": "vision"}
    for url, options in [
        (hub.url, {"headers": headers}),
        (hub.url, {"client_kwargs": {"headers": headers}}),
        (hub.url.replace("//", "//me:word@"), {"headers": {"X-Team": "vision"}}),
    ]:
        Dataset(url, storage_options=options)[0]
    assert all("authorization" in map(str.lower, each[2]) for each in hub.front.requests)
    sent = [set(map(str.lower, each[2])) for each in hub.cdn.requests]
    assert all("x-team" in names and not names & {"authorization", "cookie"} for names in sent)


@pytest.mark.parametrize(("to", "cause"), [("/set/x", "more than 10"), ("file:///x", "not HTTP")])
def test_a_redirect_to_nowhere_fails_at_once(web, pauses, to, cause):
    web.fault = lambda *_: (302, {"Location": to}, b"")
    with pytest.raises(DataError, match=cause):
        Dataset(f"{web.url}/set")
    assert not pauses


@pytest.fixture
def aws(buckets, tmp_path, monkeypatch):
    """An S3 that takes only the key `front.key`, and a process with no credentials but ours."""
    for name in "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "PROFILE":
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    ask = forward(buckets["s3"].port)

    def check(method, target, headers, body):
        if f"Credential={front.key}/" in headers["Authorization"]:
            return ask(method, target, headers, body)
        return front.refusal

    with Front(check) as front:
        front.refusal = s3_error(400, "ExpiredToken")
        yield front, f"{buckets['s3'].url}/set", {"endpoint_url": front.url}


def write_key(folder, key):
    text = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = secret\n"
    (folder / "credentials").write_text(text)


@pytest.mark.parametrize("refusal", [(400, "ExpiredToken"), (403, "InvalidAccessKeyId")])
def test_a_rewritten_credentials_file_is_taken_up(aws, tmp_path, pauses, refusal):
    front, url, options = aws
    front.refusal, front.key = s3_error(*refusal), "first"
    write_key(tmp_path, front.key)
    dataset = Dataset(url, storage_options=options)
    front.key = "second"
    with pytest.raises(DataError, match=f"(expired|denied).*{refusal[1]}"):
        dataset[0]
    write_key(tmp_path, front.key)
    assert indices(dataset) == list(range(32))
    front.key = "a-third"
    write_key(tmp_path, front.key)
    front.requests.clear()
    Dataset(url, storage_options=options)
    assert all("=a-third/" in request[2]["Authorization"] for request in front.requests)


def test_credentials_that_are_renewed_late_are_waited_for(aws, tmp_path, monkeypatch):
    front, url, options = aws
    front.key = "new"
    write_key(tmp_path, "stale")
    monkeypatch.setattr(waiting, "pause", lambda seconds: seconds and write_key(tmp_path, "new"))
    assert len(Dataset(url, storage_options=options)) == 32


def test_credentials_that_state_their_end_are_fetched_again(aws, tmp_path):
    front, url, options = aws
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/key\n")

    def issue(key):
        front.key = key
        end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 120))
        grant = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s", "Expiration": end}
        (tmp_path / "key").write_text(json.dumps(grant))

    issue("first")
    store = open_store(url, {**options, "max_retries": 0})
    assert store.size("data") == len(DATA)
    issue("second")
    assert store.read("data", 0, 9) == DATA[:9]


def test_a_rewritten_token_file_for_gcs_is_taken_up(buckets, tmp_path, monkeypatch):
    from gcsfs.credentials import GoogleCredentials
    from google.oauth2.credentials import Credentials

    ask, token = forward(buckets["gs"].port), tmp_path / "token"

    def connect(self, method=None):  # the real one would have Google exchange the file for a token
        self.credentials = Credentials(token.read_text(), expiry=datetime(9000, 1, 1))

    monkeypatch.setattr(GoogleCredentials, "connect", connect)

    def check(method, target, headers, body):
        sent = {name.lower(): value for name, value in headers.items()}["authorization"]
        valid = sent == f"Bearer {token.read_text()}"
        return ask(method, target, headers, body) if valid else (401, {}, b"")

    with Front(check) as front:
        token.write_text("first")
        options = {**buckets["gs"].through(front), "token": str(token)}
        store = open_store(f"{buckets['gs'].url}/set", options)
        assert store.size("data") == len(DATA)
        token.write_text("second")
        assert store.read("data", 0, 9) == DATA[:9]


@pytest.fixture
def no_proxies(monkeypatch):
    for name in "http_proxy", "https_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.usefixtures("no_proxies")
def test_proxies_are_honoured(served, monkeypatch, pauses):
    front, url, options = served
    with deaf_address() as address:
        monkeypatch.setenv("http_proxy", front.url.replace("//", "//me:word@"))
        url = url.replace(front.url, address)
        options = {**options, "endpoint_url": address} if options else {}
        assert indices(url, storage_options=options) == list(range(32))
        login = "Basic " + base64.b64encode(b"me:word").decode()
        assert all(request[1].startswith(address) for request in front.requests)
        assert {request[2].get("Proxy-Authorization") for request in front.requests} == {login}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(DataError, match="3 tries"):
            Dataset(url, storage_options=options)


@pytest.mark.usefixtures("no_proxies")
def test_a_proxy_that_refuses_a_tunnel_is_named(web, monkeypatch):
    web.fault = lambda *_: 407
    monkeypatch.setenv("https_proxy", web.url.replace("http://", "me:word@"))
    with deaf_address() as address, pytest.raises(DataError, match="407 Proxy Auth") as caught:
        Dataset(address.replace("http", "https"))
    assert [request[0] for request in web.requests] == ["CONNECT"]
    assert "word" not in str(caught.value)
