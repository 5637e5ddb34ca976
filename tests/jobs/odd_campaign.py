"""Loops that do more than train one model in every step: odd_campaign.py CASE."""

import copy
import gc
import pickle
import subprocess
import sys

import torch
from fp8_model import WIDTH, Linear, Model, loss_of

CASE = sys.argv[1]
torch.manual_seed(0)
model, plain = (
    Model(),
    torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 8)),
)
optimizer, of_plain = (torch.optim.AdamW(each.parameters(), 1e-3) for each in (model, plain))


def train(steps, forward=model, optimizer=optimizer):
    for _ in range(steps):
        loss_of(forward).backward()
        optimizer.step()
        optimizer.zero_grad()


def counted(forward=model):
    """Prints the probe's calls in a step between looks, and the hook tables that it has left."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("fp4audit_probe"):
            calls.append(frame.f_code.co_name)

    train(16, forward)
    sys.setprofile(note)
    train(1, forward)
    sys.setprofile(None)
    print(len(calls), sum(weight._backward_hooks is not None for weight in model.parameters()))


def counted_with_three_regions():
    region = torch.compile(lambda x: x.sin(), backend="aot_eager")
    counted(lambda x: region(region(region(model(x)))))


def copies():
    """Each is made as a look begins, or as `check` inspects."""
    average = copy.deepcopy(model).requires_grad_(False)
    for step in range(1, 23):
        train(1)
        if step % 4 == 0:
            average.load_state_dict(model.state_dict())
        if step in (10, 11, 20):
            twin = copy.deepcopy(model)
            hooks = sum(len(x._forward_hooks) + len(x._forward_pre_hooks) for x in twin.modules())
            print("copied with", hooks, "hooks", flush=True)
            pickle.dumps([model, twin])


def frozen_heap():
    """As the fix for a slow collector says. No GEMM has the copy's root on its stack."""
    whole = copy.deepcopy(torch.nn.ModuleDict({"decoder": model}))
    gc.freeze()
    train(22, whole["decoder"], torch.optim.AdamW(whole.parameters(), 1e-3))


def module_built_in_compiled_code():
    class Softened(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Softsign()
            self.register_parameter("bias", model.lm_head.bias)

    whole = torch.compile(lambda x: Softened().inner(x), backend="aot_eager", fullgraph=True)
    train(1, lambda x: whole(model(x)))
    with torch.compiler.set_stance("fail_on_recompile"):
        train(21, lambda x: whole(model(x)))


def side_trainings():
    train(15)
    subprocess.run([sys.executable, __file__, "plainly"], check=True)
    train(4)
    train(3, plain, of_plain)
    train(15)


def plainly():
    train(15, plain, of_plain)


def idle_expert():
    model.experts = torch.nn.ModuleList(Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
    optimizer.add_param_group({"params": model.experts.parameters()})
    train(15, lambda x: model(model.experts[0](x) + model.experts[1](x)))
    train(20, lambda x: model(model.experts[0](x) + 0 * model.experts[1](x)))


class Taught(torch.nn.Module):
    """The teacher is quantized too. Its input needs a gradient, and gets none from it."""

    def __init__(self, teacher):
        super().__init__()
        self.teacher, self.student = teacher, model

    def forward(self, x):
        with torch.no_grad():
            targets = self.teacher(x)
        return self.student(x) - targets


def teacher():
    train(22, Taught(Model()))


def compiled_teacher():
    train(22, Taught(torch.compile(Model(), backend="aot_eager")))


def compiled_with_teacher():
    train(22, torch.compile(Taught(Model()), backend="aot_eager"))


def wrong_teacher():
    taught = Taught(Model())
    layer = taught.teacher.layers[1]
    layer.forward = lambda x: 2 * Linear.forward(layer, x)
    train(22, taught)


def unseen_kernel():
    train(15)
    layer = model.layers[1]
    layer.forward = lambda x: (x[:, None] * layer.weight).sum(-1)
    train(10)


def rare_generator():
    generator = Model(1)
    of_generator = torch.optim.AdamW(generator.parameters(), 1e-3)
    generator.layers[0].gain = 2
    for step in range(1, 36):
        train(1)
        if step % 5 == 3:
            train(1, generator, of_generator)


def endless_overflow():
    scaler = torch.amp.GradScaler("cpu")
    for step in range(1, 75):
        scaler.scale(loss_of(model) * (torch.inf if step > 15 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def under_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = model

        def training_step(self, *_):
            return loss_of(self.inner)

        validation_step = training_step

        def configure_optimizers(self):
            return optimizer

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    batches = (torch.utils.data.DataLoader(range(count)) for count in (15, 1))
    lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(Module(), *batches)


globals()[CASE]()
