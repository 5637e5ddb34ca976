"""Trains on the CPU, and keeps its host busy in several ways. Comments name the lines."""

import gc
import threading
import time

import torch


class Documents(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.03)  # in the dataset
        return torch.ones(32)


def masks():
    while True:
        time.sleep(0.03)  # in a generator
        yield torch.ones(1, 32)


graphs = []
layers = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 32))


def backend(graph, _inputs):
    graphs.append(graph)
    return graph


@torch.compile(backend=backend, fullgraph=True)
def loss_of(x):
    return layers(x).square().mean()


threads = None
for batch, mask in zip(torch.utils.data.DataLoader(Documents()), masks(), strict=False):
    loss_of(batch * mask).backward()
    gc.freeze()
    litter = [[] for _ in range(50_000)]
    gc.collect()  # asked for
    threads = threads or threading.active_count()
    print("state", len(graphs), threading.active_count() - threads, len(gc.callbacks), flush=True)
