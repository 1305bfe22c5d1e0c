import os

import pytest
from sources.helpers import class_names, images, no_warnings, read, write_files

from shardkit.errors import ShardkitError
from shardkit.sources.text import Text


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_unicode_is_read_without_a_word(encoding):
    text = "path,label\n" + "a.jpg,owl\n" * 30_000 + "b.jpg,сова 猫\n"
    with no_warnings():
        assert Text(text.encode(encoding), "a").checked().lines().read() == text


@pytest.mark.parametrize(
    ("name", "encoding"), [("сова", "cp1251"), ("麻雀", "gbk"), ("é", "cp1252")]
)
def test_a_code_page_is_never_guessed(tmp_path, name, encoding):
    texts = {"list.csv": f"path,label\na.jpg,{name}\n", "classes.txt": f"owl\n{name}\n"}
    files = {key: text.encode(encoding) for key, text in texts.items()}
    write_files(tmp_path, files | images("a.jpg"))
    for source, options in [
        (tmp_path / "list.csv", {}),
        (tmp_path, {"labels": tmp_path / "list.csv", "classes": tmp_path / "classes.txt"}),
    ]:
        with pytest.raises(ShardkitError, match=r"line 2: .*--encoding"):
            read(source, **options)
        with no_warnings():
            assert class_names(read(source, encoding=encoding, **options)) == {"a.jpg": name}


def test_the_wrong_encoding():
    with pytest.raises(ShardkitError, match="line 1: this is not utf-8"):
        Text(b"caf\xe9", "a", "utf-8").checked()
    with pytest.raises(ShardkitError, match="--encoding"):
        Text(b"owl\n", "a", "utf-16").checked()


def test_a_code_page_is_noticed_far_into_a_long_file():
    text = "a.jpg,owl\n" * 250_000 + "b.jpg,café au lait\n"
    with pytest.raises(ShardkitError, match="line 250001: "):
        Text(text.encode("cp1252"), "a").checked()
    with no_warnings():
        assert Text(text.encode(), "a").checked().lines().read() == text


def test_a_replacement_character_in_the_file_is_text():
    good = "owl\ufffd\n".encode()
    assert Text(good, "a").checked().lines().read() == "owl\ufffd\n"
    with pytest.raises(ShardkitError, match="line 2: "):
        Text(good + b"\xe9", "a").checked()


def test_files_may_be_named_in_the_lists_code_page(tmp_path):
    name = "麻雀.jpg".encode("gbk")
    write_files(tmp_path, {"list.txt": name + b" 3\n"} | images(os.fsdecode(name)))
    assert read(tmp_path / "list.txt", encoding="gbk").labels == [(os.fsdecode(name), 3)]


def test_a_pipe_can_be_read_twice():
    reading, writing = os.pipe()
    os.write(writing, b"owl\nemu\n")
    os.close(writing)
    text = Text.of_file(f"/dev/fd/{reading}", None)
    os.close(reading)
    assert list(text.lines()) == list(text.lines()) == ["owl\n", "emu\n"]


def test_a_file_that_is_rewritten_between_two_readings_is_an_error(tmp_path):
    (path := tmp_path / "list.txt").write_text("a.jpg 1\n")
    text = Text.of_file(str(path), None)
    path.write_text("a.jpg 20\n")
    with pytest.raises(ShardkitError, match=r"list\.txt changed while it was read"):
        text.lines().read()
