"""Constructed: only the names of DeepSpeed's own."""


class DeepSpeedEngine:
    global_steps = 7

    def _take_model_step(self, lr_kwargs): ...

    def save_checkpoint(self, save_dir, tag=None):
        print("WROTE deepspeed", save_dir, flush=True)
        return True
