"""Where each library runs its GEMMs, casts, collectives and steps."""

# The module to wait for, the file here, and its function of the probe and that module.
BACKENDS = (
    ("torch", "aten", "attach"),
    ("torch", "training_loop", "attach"),
    ("torch", "c10d", "attach"),
    ("torch._dynamo.output_graph", "dynamo", "attach"),
    ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "c10d", "attach_fsdp"),
    ("transformer_engine.pytorch", "te_gemms", "attach"),
    ("transformer_engine.pytorch", "te_recipes", "attach"),
    ("transformer_engine.pytorch.ops.fused.grouped_mlp", "te_grouped_mlp", "attach"),
    ("transformer_engine.pytorch.ops.fused.forward_grouped_mlp", "te_grouped_mlp", "attach"),
    ("transformer_engine.pytorch.ops.fused.backward_grouped_mlp", "te_grouped_mlp", "attach"),
    ("transformer_engine.pytorch.attention.fused_mla_q_uproj", "te_fused_mla", "attach"),
    ("fused_weight_gradient_mlp_cuda", "apex", "attach"),
    ("triton", "triton", "attach"),
    ("torch.distributed.pipelining.stage", "pipelining", "attach"),
)
