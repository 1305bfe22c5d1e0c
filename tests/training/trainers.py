"""Run under torchrun: examples one after the other. Each rank writes down what it saw."""

import json
import os
import runpy
import sys
from pathlib import Path

import open_clip
import torch

from shardkit.reading.pipeline import Prefetcher

out = Path(sys.argv[1])
deliver, seen = Prefetcher.next_batch, {}


def noting(prefetcher):
    epoch, batch = prefetcher.position.epoch, deliver(prefetcher)
    if prefetcher.schedule.order.shuffle:
        seen[name].append([epoch, batch.indices.tolist()])
    return batch


def wrap_on_cpu(self, module, device_ids=None, **options):
    """open_clip and timm name their device, which PyTorch allows only for a GPU."""
    wrap(self, module, **options)


wrap = torch.nn.parallel.DistributedDataParallel.__init__
torch.nn.parallel.DistributedDataParallel.__init__ = wrap_on_cpu
Prefetcher.next_batch = noting
open_clip.add_model_config(out / "tiny.json")
# Each script would start a process group and end it, and the next could not reuse the port.
torch.distributed.init_process_group("gloo")
end = torch.distributed.destroy_process_group
torch.distributed.init_process_group = torch.distributed.destroy_process_group = lambda *_, **__: 0
for name, command in json.loads((out / "commands.json").read_text()).items():
    sys.argv, seen[name] = command, []
    runpy.run_path(command[0], run_name="__main__")
    torch.distributed.barrier()
(out / f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
end()
