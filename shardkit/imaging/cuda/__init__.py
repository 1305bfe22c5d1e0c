"""JPEGs to finished pixels on a CUDA device. Only `gpu.py` calls torch.cuda."""
