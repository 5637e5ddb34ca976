"""Stands in for userbuffers, which need several GPUs. NCCL carries the same data."""

import torch
import torch.distributed as dist


class Communicator:
    """Of a job whose tensor-parallel group is its whole world."""

    def __init__(self, shape, dtype):
        self.buffer = torch.zeros(shape, dtype=dtype, device="cuda")
        self.own = self.buffer.chunk(dist.get_world_size())[dist.get_rank()]

    def is_fp8_ubuf(self):
        return self.buffer.dtype == torch.uint8

    def with_cublasmp(self):
        return False

    def copy_into_buffer(self, tensor, local_chunk):
        self.own.copy_(tensor.reshape(self.own.shape))

    def get_buffer(self, local_chunk=False, shape=None):
        """With a storage of its own, as the real one has."""
        return torch.from_dlpack((self.own if local_chunk else self.buffer).view(shape))


def install_communicators(base):
    def initialize(shape, *_, **__):
        base._ub_communicators, base._ub_initialized = {}, True
        for layers, gathers in (("qkv fc1", ("fprop", "dgrad")), ("proj fc2", ("dgrad",))):
            for layer in layers.split():
                for pass_ in ("fprop", "dgrad", "wgrad"):
                    dtype = torch.uint8 if pass_ in gathers else torch.bfloat16
                    key = f"{layer}_{pass_}", base.UserBufferQuantizationMode.FP8
                    base._ub_communicators[key] = Communicator(shape, dtype)

    base.initialize_ub = initialize


def install_gemm(tex):
    gemm = tex.generic_gemm

    def overlapped(*args, **options):
        if (peers := options.get("comm_overlap")) is None:
            return gemm(*args, **options)
        alone = dict.fromkeys(("comm_overlap", "comm_type", "extra_output"))
        gathers = options["comm_type"] == tex.CommOverlapType.AG
        if gathers:
            dist.all_gather_into_tensor(peers.buffer, peers.own.clone())
        out, bias, gelu, _ = gemm(*args, **options | alone | {"bulk_overlap": False})
        if not gathers and options["bulk_overlap"]:
            dist.reduce_scatter_tensor(peers.own, peers.buffer.clone())
        elif not gathers:
            dist.reduce_scatter_tensor(options["extra_output"], out)
            out.zero_()  # the real one never writes it
        return out, bias, gelu, options["extra_output"]

    tex.generic_gemm = overlapped
