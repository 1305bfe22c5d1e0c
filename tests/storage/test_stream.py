import zlib

import pytest

from shardkit.storage import LocalStore, stream
from shardkit.storage.store import ShortRead

DATA = bytes(range(250))


@pytest.mark.parametrize("block_bytes", [1, 7, 50, 1000])
def test_peeking_does_not_move_and_only_gaps_are_checksummed(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(stream, "BLOCK_BYTES", block_bytes)
    (tmp_path / "file").write_bytes(DATA)
    file = stream.FileStream(LocalStore(tmp_path), "file", len(DATA))
    assert (file.peek(90, 70), file.position) == (DATA[90:160], 0)
    assert (file.span(20, 80), file.position) == (DATA[20:100], 100)
    assert file.peek(100, 150) == DATA[100:]
    file.skip_to(250)
    assert file.gap_checksum == zlib.crc32(DATA[:20] + DATA[100:])
    with pytest.raises(ShortRead):
        file.span(250, 1)
