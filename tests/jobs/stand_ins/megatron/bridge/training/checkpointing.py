"""Constructed: only the names of Megatron-Bridge's own."""


def save_checkpoint(state, model):
    print("WROTE bridge", state.cfg.checkpoint.save, flush=True)


def save_megatron_model(state):
    save_checkpoint(state=state, model=[])
