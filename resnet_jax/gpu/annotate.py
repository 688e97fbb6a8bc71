"""Named ranges that both JAX's profiler and Nsight Systems show."""

import nvtx
from jax.profiler import StepTraceAnnotation, TraceAnnotation

_DOMAIN = nvtx.get_domain("resnet-jax")


class annotate:
    """A context. With no profiler attached, it costs a few microseconds."""

    __slots__ = ("_attributes", "_jax")

    def __init__(self, name: str, *, step: int | None = None) -> None:
        self._jax = (
            TraceAnnotation(name) if step is None else StepTraceAnnotation(name, step_num=step)
        )
        self._attributes = _DOMAIN.get_event_attributes(message=name)

    def __enter__(self) -> None:
        _DOMAIN.push_range(self._attributes)
        self._jax.__enter__()

    def __exit__(self, *_: object) -> None:
        self._jax.__exit__(None, None, None)
        _DOMAIN.pop_range()
