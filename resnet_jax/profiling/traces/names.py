"""Host events' names, less what makes each instance unique."""

import functools
import re

from resnet_jax.profiling.timeline import STEP

_STEP = re.compile(r"(ProfilerStep|(train(ing)?[_ ]?)?step|iter(ation)?|batch)([ _#:-]*\d+)?", re.I)
_INSTANCE = re.compile(r", (op_id|seq) = .*|:#.*#$| \(CudaGraph:\d+\)$|_v\d{4,}$")


@functools.lru_cache(2**14)
def range_name(name: str) -> str:
    name = _INSTANCE.sub("", name[:1000])
    return STEP if _STEP.fullmatch(name) else name
