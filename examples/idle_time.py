"""A GPU that waits for its host. The argument says why: loader, item, or healthy for neither."""

import sys
import time

import torch
import transformer_engine.pytorch as te
from model import RECIPES, VOCAB, Decoder

fault = sys.argv[1]


class Documents(torch.utils.data.Dataset):
    def __len__(self):
        return 4096

    def __getitem__(self, index):
        if fault == "loader":
            time.sleep(0.05)  # a slow file system
        return torch.randint(VOCAB, (2048,))


class Logged(Decoder):
    def run_layer(self, index, x):
        x = super().run_layer(index, x)
        largest = x.detach().amax()
        self.largest = largest.item() if fault == "item" else largest
        return x


model, recipe = Logged(layers=8), RECIPES["current"]()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
for batch in torch.utils.data.DataLoader(Documents(), batch_size=4, pin_memory=True):
    tokens = batch.cuda(non_blocking=True)
    with te.autocast(recipe=recipe):
        logits = model(tokens)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
