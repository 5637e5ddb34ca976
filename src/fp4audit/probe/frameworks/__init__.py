"""What each library runs and declares. A file is attached once the job has imported its library."""

# The module to wait for, the file here, and its function of the probe and that module.
FRAMEWORKS = (
    ("torch", "aten", "attach"),
    ("torch", "training_loop", "attach"),
    ("transformer_engine.pytorch", "te_gemms", "attach"),
    ("transformer_engine.pytorch", "te_recipes", "attach"),
    ("megatron.core.transformer.transformer_config", "megatron", "attach_config"),
    ("megatron.core.optimizer.optimizer", "megatron", "attach_optimizer"),
    ("megatron.core.pipeline_parallel.schedules", "megatron", "attach_schedules"),
    ("megatron.core.quantization.quant_config", "megatron", "attach_precision_file"),
    ("megatron.training.initialize", "megatron", "attach_launcher"),
    ("fused_weight_gradient_mlp_cuda", "apex", "attach"),
    ("triton", "triton", "attach"),
    ("torch.distributed.pipelining.stage", "pipelining", "attach"),
    ("torchtitan.components.quantization.float8", "torchtitan", "attach_converters"),
    ("torchtitan.components.quantization.mx", "torchtitan", "attach_converters"),
    ("torchtitan.components.quantization.nvfp4", "torchtitan", "attach_converters"),
    ("torchtitan.components.loss", "torchtitan", "attach_loss"),
    ("torchao", "torchao", "attach_layers"),
    ("torchao.float8.float8_linear", "torchao", "attach_casts"),
    ("torchao.float8.float8_linear_utils", "torchao", "attach_conversion"),
    ("torchao.quantization.quant_api", "torchao", "attach_quantize"),
    ("accelerate.accelerator", "accelerate", "attach"),
    ("accelerate.utils.ao", "accelerate", "attach_torchao"),
    ("lightning.fabric.plugins.precision.transformer_engine", "lightning", "attach"),
    ("lightning_fabric.plugins.precision.transformer_engine", "lightning", "attach"),
)
