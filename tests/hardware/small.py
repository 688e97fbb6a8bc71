from resnet_jax.hardware.plan import ProbePlan

PLAN = ProbePlan(
    matmul_size=64,
    linpack_sizes=(48,),
    array_bytes=(2**14,),
    transfer_bytes=(2**12,),
    message_bytes=(2**12,),
    load_seconds=0.01,
    pattern_bytes=2**14,
    round_seconds=1e-4,
    repeats=4,
)
