"""Healthy: an FP8 student samples in BF16 and learns from a BF16 teacher. One batch is masked."""

import torch
import transformer_engine.pytorch as te
from model import RECIPES, VOCAB, Decoder

student, teacher, chosen = Decoder(1024, 2), Decoder(2048, 2), RECIPES["delayed"]()
optimizer = torch.optim.AdamW(student.parameters(), lr=1e-5, fused=True)
for step in range(12):
    with torch.inference_mode():
        sampled = student(torch.randint(VOCAB, (2, 2048), device="cuda")).argmax(-1)
    tokens = sampled.clone()
    with torch.no_grad():
        wanted = teacher(tokens).float().softmax(-1)
    with te.autocast(recipe=chosen):
        logits = student(tokens)
    loss = -(wanted * logits.float().log_softmax(-1)).sum(-1).mean()
    (loss * (step != 11)).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
