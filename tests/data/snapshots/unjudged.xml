<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="fp4audit" tests="26" failures="0" errors="1">
  <testsuite name="fp4audit" tests="26" failures="0" errors="1" skipped="25">
    <properties>
      <property name="verdict" value="inconclusive" />
      <property name="summary" value="evidence is missing, numbers judged for 0% of the quantized work" />
      <property name="numbers_judged" value="0.0" />
      <property name="precision_only" value="false" />
      <property name="requested" value="fp8" />
      <property name="command" value="bash megatron.sh --fp8-format hybrid --fp8-recipe tensorwise --num-layers 2 --cuda-graph-impl transformer_engine --te-rng-tracker" />
      <property name="gpu" value="NVIDIA H200" />
    </properties>
    <testcase classname="fp4audit" name="precision-fallback">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="unexpected-quantization">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="nvfp4-recipe">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="recipe-mismatch">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="rank-mismatch">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="dead-gradients">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="wrong-result">
      <skipped message="the GEMMs run in a CUDA graph; check once with graphs turned off: drop `--cuda-graph-impl` and its options" />
    </testcase>
    <testcase classname="fp4audit" name="wrong-gradient">
      <skipped message="needs evidence that this older audit lacks; run `check` again" />
    </testcase>
    <testcase classname="fp4audit" name="lossy-accumulation">
      <skipped message="needs evidence that this older audit lacks; run `check` again" />
    </testcase>
    <testcase classname="fp4audit" name="weights-disagree">
      <skipped message="needs evidence that this older audit lacks; run `check` again" />
    </testcase>
    <testcase classname="fp4audit" name="weights-not-updated">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="unmatched-pattern">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="out-of-range">
      <skipped message="the GEMMs run in a CUDA graph; check once with graphs turned off: drop `--cuda-graph-impl` and its options" />
    </testcase>
    <testcase classname="fp4audit" name="host-bound">
      <skipped message="needs 3 steadily timed steps on an unshared GPU" />
    </testcase>
    <testcase classname="fp4audit" name="slow-rank">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="quantization-dominated">
      <skipped message="needs 3 steadily timed steps on an unshared GPU" />
    </testcase>
    <testcase classname="fp4audit" name="dgrad-slowdown">
      <skipped message="needs 3 steadily timed steps on an unshared GPU" />
    </testcase>
    <testcase classname="fp4audit" name="unfused-quantization">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="repeated-weight-cast">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="attention-fallback">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="fp32-activations">
      <skipped message="needs evidence that this older audit lacks; run `check` again" />
    </testcase>
    <testcase classname="fp4audit" name="ignored-setting">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="unused-waiver">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="high-precision-communication">
      <skipped message="evidence is missing" />
    </testcase>
    <testcase classname="fp4audit" name="high-precision-by-design">
      <skipped message="evidence is missing" />
      <system-out>note: output head: BF16 in output_layer

note: attention: not quantized, as the recipe has no fp8_dpa
evidence: TE: INFO:DotProductAttention:Running with FusedAttention backend (sub-backend 1)</system-out>
    </testcase>
    <testcase classname="fp4audit" name="missing-evidence">
      <error type="missing-evidence" message="Numbers were judged for 0% of the quantized GEMM work, and a pass needs 95%. Unjudged are those of decoder.layers.{0-1}.{self_attention.linear_qkv, self_attention.linear_proj, mlp.linear_fc1, mlp.linear_fc2} (100%): the GEMMs run in a CUDA graph.">error: Numbers were judged for 0% of the quantized GEMM work, and a pass needs 95%. Unjudged are those of decoder.layers.{0-1}.{self_attention.linear_qkv, self_attention.linear_proj, mlp.linear_fc1, mlp.linear_fc2} (100%): the GEMMs run in a CUDA graph.
fix: Check once with graphs turned off: drop `--cuda-graph-impl` and its options. For a verdict on precision only, check with `--no-numerics`.</error>
    </testcase>
  </testsuite>
</testsuites>
