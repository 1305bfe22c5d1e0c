"""docs/gpu.md's example, on a simulated GPU. That is slow, so its batch is made smaller."""

import re
from pathlib import Path

from support.pictures import write_dataset
from support.simulated_gpu import simulate

PAGE = Path(__file__).parents[2] / "docs/gpu.md"


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "out/train", [4])
    (code,) = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    with simulate():
        exec(code.replace(", 256,", ", 4,"), names := {})
        names["train"].close()
    assert capsys.readouterr().out == "gpu\n" and names["images"].shape == (4, 3, 224, 224)
