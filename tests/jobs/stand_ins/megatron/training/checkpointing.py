"""Constructed: only the names of Megatron's own."""


def save_checkpoint(iteration, model, optimizer, opt_param_scheduler, operations):
    print("WROTE megatron", flush=True)


def load_checkpoint(model, optimizer, opt_param_scheduler):
    return 2000, 1
