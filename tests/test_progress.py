from shardkit.progress import Progress


def test_nested_bars_write_no_escapes_into_a_pipe(capsys):
    progress = Progress(True)
    with progress.bar("Outer", 2, " files"), progress.bar("Inner", 2, " files"):
        progress.say("A note")
    written = capsys.readouterr().err
    assert "Inner" in written and "\x1b" not in written
