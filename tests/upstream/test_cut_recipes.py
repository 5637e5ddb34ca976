"""What tests/gpu/test_bridge.py would train, as far as Bridge's validation shows it."""

import json
import re
import subprocess
import sys

from bridge_cases import CASES, REHEARSALS
from installed import JOBS, needs

TRAITS = {
    "graph": {"cuda_graph_impl": "full_iteration"},
    "tp": {"tensor_model_parallel_size": 2, "sequence_parallel": True},
    "qwen": {"num_moe_experts": 8, "moe_token_dispatcher_type": "alltoall"},
    "deepseek": {"mtp_num_layers": 1, "multi_latent_attention": True, "moe_layer_freq": [0, 1]},
    "nemotron": {"hybrid_layer_pattern": "ME*E", "num_moe_experts": 8},
}
FORMATS = {
    "fp8": {"fp4": None, "fp8": "hybrid", "fp8_recipe": "tensorwise", "fp8_param": True},
    "mxfp8": {"fp4": None, "fp8": "e4m3", "fp8_recipe": "mxfp8", "fp8_param": False},
    "nvfp4": {"fp4": "e2m1", "fp8": None, "fp4_param": False},
}
SHIPPED = {
    "llama": {"num_layers": 80, "tp_comm_overlap": True},
    "deepseek": {"num_layers": 61, "moe_flex_dispatcher_backend": "hybridep"},
}


@needs("megatron-bridge", "0.8")
def test_recipes_are_valid_and_keep_what_they_stand_for(tmp_path):
    expected = {}
    for name, case in CASES.items():
        job = f"WORLD_SIZE={case.ranks} {case.recipe}"
        traits = TRAITS[name] | {"tp_comm_overlap": False, "first_last_layers_bf16": False}
        expected[f"{job} --fp8"] = traits | FORMATS["fp8"]
        expected[f"NVTE_PLUGIN=blackwell {job}"] = traits | FORMATS[case.precision]
    for name, (recipe, world, _transport) in REHEARSALS.items():
        expected[f"WORLD_SIZE={world} {recipe} --shipped"] = SHIPPED[name]

    command = [sys.executable, JOBS / "bridge_validate.py", *expected]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)

    models = json.loads(re.search("^MODELS (.*)", done.stdout, re.M)[1])
    for (job, traits), model in zip(expected.items(), models, strict=True):
        assert {name: model[name] for name in traits} == traits, job
