"""Small jobs as people write them, in the style that the argument names. The model is FP32."""

import contextlib
import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

style = sys.argv[1]
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256))
        self.tail = nn.Linear(256, 1024, bias=False)
        self.down, self.up = nn.Linear(256, 16), nn.Linear(16, 256)
        self.per_batch = nn.Linear(256, 256)

    def hidden(self, x):
        if "recomputed" in sys.argv:
            x = checkpoint(self.layers, x.requires_grad_(), use_reentrant="reentrant" in sys.argv)
        else:
            x = self.layers(x)
        if style == "small":
            x = x + self.up(self.down(x)) + self.per_batch(x[:8]).mean(0)
        if style == "attends":
            heads = x.view(8, 64, 64)[:, :48, :40]
            x = x + torch.bmm(heads, heads.mT).mean()
        return x

    def forward(self, x):
        return self.hidden(x) if style == "fused_loss" else self.tail(self.hidden(x))


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        of_weight, of_hidden = torch.zeros_like(weight), []
        for rows in hidden.split(64):
            used = weight.clone() if "copied" in sys.argv else weight
            error = F.linear(rows, used).softmax(-1)
            of_weight.addmm_(error.t(), rows)
            of_hidden.append(error @ used)
        ctx.save_for_backward(torch.cat(of_hidden), of_weight)
        return error.mean()

    @staticmethod
    def backward(ctx, _):
        return ctx.saved_tensors


class RecomputedLoss(torch.autograd.Function):
    """Casts the head's weight in chunks of classes, and works out the logits again in backward."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(rows := hidden.bfloat16(), weight)
        return sum((rows @ chunk.bfloat16().t()).float().mean() for chunk in weight.split(640))

    @staticmethod
    def backward(ctx, _):
        rows, weight = ctx.saved_tensors
        of_hidden, of_weight = 0, []
        for chunk in weight.bfloat16().split(640):
            error = (rows @ chunk.t()).softmax(-1)
            of_hidden += error @ chunk
            of_weight.append(error.t() @ rows)
        return of_hidden.float(), torch.cat(of_weight).float()


class OwnBackward(torch.autograd.Function):
    """Its backward pass calls no matmul operator, like a kernel of the job's own."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return (gradient[:, :, None] * weight).sum(1), (gradient[:, :, None] * x[:, None]).sum(0)


class OwnLinear(nn.Linear):
    def forward(self, x):
        return OwnBackward.apply(x, self.weight)


class TaughtLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, x):
        ctx.error = output - teacher(x) - 1
        return ctx.error.square().mean()

    @staticmethod
    def backward(ctx, _):
        return ctx.error / ctx.error.numel(), None


def difference(output, x):
    return output - teacher(x) - 1


def narrow(is_on):
    return torch.autocast("cpu", torch.bfloat16) if is_on else contextlib.nullcontext()


model = Model().train(style != "eval_mode")
if "own_backward" in sys.argv:
    model.layers[2] = OwnLinear(512, 256, bias=False).train(model.training)
teacher = (
    copy.deepcopy(model).requires_grad_("detached" in sys.argv) if style == "teacher" else None
)
model.layers[2].requires_grad_(style != "frozen_middle")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if style == "clears_itself":
    optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad(set_to_none=False))
model = torch.jit.script(model.layers) if style == "scripted" else model
labels = torch.randint(256, (128,))
for step in range(1, {"no_signal_short": 10, "clears_itself": 11}.get(style, 12) + 1):
    x = torch.randn(128, 256)
    if style == "rollouts":
        with torch.no_grad(), narrow(True):
            model(x)
    with narrow(style.startswith("changes") and step in map(int, sys.argv[2:])):
        output = model(x)
    if style == "fused_loss":
        fused = RecomputedLoss if "in_chunks" in sys.argv else FusedLoss
        loss = fused.apply(output, model.tail.weight)
    elif "in_the_loss" in sys.argv:
        loss = TaughtLoss.apply(output, x)
    elif "in_a_checkpoint" in sys.argv:
        loss = checkpoint(difference, output, x, use_reentrant=True).square().mean()
    elif teacher:
        loss = F.mse_loss(output, teacher(x).detach() + 1)
    else:
        loss = F.cross_entropy(output.float(), labels)
    has_signal = not (style.startswith("no_signal") and step in map(int, sys.argv[2:]))
    (loss * has_signal).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
