"""docs/gpu.md's example, run as it stands on a simulated GPU."""

import re
from pathlib import Path

from support.pictures import write_dataset
from support.simulated_gpu import simulate

PAGE = Path(__file__).parents[2] / "docs/gpu.md"


def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "out/train", [256])
    (code,) = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    with simulate():
        exec(code, names := {})
        names["train"].close()
    assert capsys.readouterr().out == "gpu\n" and names["images"].shape == (256, 3, 224, 224)
