"""The optimizer and its learning-rate schedule, both built from optax's."""

import logging
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from resnet_jax.config import Config
from resnet_jax.errors import InputError, blaming
from resnet_jax.training.muon import muon

_LONGEST_WARMUP = 0.2  # of the run

log = logging.getLogger(__name__)


class Schedule(NamedTuple):
    """A linear warm-up into a cosine that ends at zero. Call it with a step, counted from 0."""

    peak: Any
    warmup_steps: Any
    total_steps: Any

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int) -> "Schedule":
        total = config.epochs * steps_per_epoch
        warmup = min(config.optimizer.warmup_epochs * steps_per_epoch, _LONGEST_WARMUP * total)
        end = np.inf if config.optimizer.schedule == "constant" else total
        return cls(np.float32(peak_learning_rate(config)), np.float32(int(warmup)), np.float32(end))

    def __call__(self, step: Any) -> Array:
        # optax takes no traced lengths, so each of its schedules gets a progress from 0 to 1.
        rising = optax.linear_schedule(0.0, 1.0, 1)((step + 1) / (self.warmup_steps + 1))
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.peak * rising * optax.cosine_decay_schedule(1.0, 1)(jnp.maximum(progress, 0))


class Hyperparameters(NamedTuple):
    """The step's arguments, so that another learning rate or run length reuses the program.

    A field that is None is compiled in from the config. Runs that share a program give them all.
    """

    schedule: Schedule
    seed: Any = None
    momentum: Any = None
    weight_decay: Any = None

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int, *, shared: bool = False) -> "Hyperparameters":
        optimizer, own = config.optimizer, cls(Schedule.of(config, steps_per_epoch))
        if not shared:
            return own
        momentum, decay = np.float32(optimizer.momentum), np.float32(optimizer.weight_decay)
        return own._replace(seed=np.uint32(config.seed), momentum=momentum, weight_decay=decay)

    def at_constant_rate(self, learning_rate: float) -> "Hyperparameters":
        return self._replace(schedule=Schedule(*map(np.float32, (learning_rate, 0, np.inf))))


def peak_learning_rate(config: Config) -> float:
    """With the linear scaling of Goyal et al. 2017, if it is on."""
    meant_for = config.optimizer.lr_batch_size
    return config.optimizer.lr * (config.batch_size / meant_for if meant_for else 1)


def build_optimizer(
    config: Config, hyper: Hyperparameters, step: Any = 0
) -> optax.GradientTransformationExtraArgs:
    """Inside the traced step, which has both `hyper` and `step` as arguments.

    Clipping and freezing add no state, so a run may be continued with other values of them.
    """
    if build := config.optimizer.build:
        with blaming("optimizer.build", build):
            # An optimizer's own count falls behind the run's if it accumulates or skips steps.
            inner = build(lambda count: hyper.schedule(count if isinstance(count, int) else step))
        if isinstance(inner, optax.MultiSteps):
            inner = inner.gradient_transformation()
        if not isinstance(inner, optax.GradientTransformation):
            raise InputError(
                f"optimizer.build gave a {type(inner).__name__}, but must give an "
                "optax.GradientTransformation, as in build=lambda schedule: optax.lion(schedule)."
            )
        inner = _with_plain_state(optax.with_extra_args_support(inner))
    else:
        inner = optax.with_extra_args_support(_named(config, hyper, hyper.schedule(step)))

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        if most := config.optimizer.clip_norm:
            grads, _ = optax.clip_by_global_norm(most).update(grads, optax.EmptyState())
        updates, state = inner.update(grads, state, params, **extra)
        if config.model.freeze_backbone:  # a gradient of zero would not stop the decay
            updates = jax.tree.map(jnp.zeros_like, updates) | {"head": updates["head"]}
        return updates, state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def schedule_free_average(opt_state: Any, params: Any) -> Any:
    """What a schedule-free optimizer means to be evaluated, which is not `params`. Else None."""

    def is_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    free = next(filter(is_free, jax.tree.leaves(opt_state, is_leaf=is_free)), None)
    return free and optax.contrib.schedule_free_eval_params(free, params)


def check_optimizer(config: Config, params: Any) -> None:
    """A user's, from the shapes of `params` alone."""
    asked = []

    def schedule(step: Any) -> Array:
        asked.append(step)
        return jnp.ones(())

    def one_update(params: Any) -> tuple[Any, Any, Any]:
        optimizer = build_optimizer(config, Hyperparameters(cast(Schedule, schedule)))
        schedule_free_average(state := optimizer.init(params), params)
        return state, *optimizer.update(params, state, params, value=jnp.zeros(()))

    part = "The optimizer of optimizer.build"
    with blaming(part, config.optimizer.build):
        before, updates, after = jax.eval_shape(one_update, params)
    for what, found, wanted in (("updates", updates, params), ("next state", after, before)):
        if jax.tree.map(np.shape, found) != jax.tree.map(np.shape, wanted):
            like = "the parameters" if what == "updates" else "its first"
            raise InputError(f"{part} gives {what} of other shapes than {like}.")
    if not asked:
        log.warning(f"{part} ignores its schedule, so optimizer.lr and the logged lr do not apply.")


def _named(config: Config, hyper: Hyperparameters, rate: Array) -> optax.GradientTransformation:
    """SGD and AdamW are PyTorch's: one adds decay to the gradient, and one decouples it."""
    given = config.optimizer
    momentum = given.momentum if hyper.momentum is None else hyper.momentum
    decay = given.weight_decay if hyper.weight_decay is None else hyper.weight_decay

    def kernels(params: Any) -> Any:
        return jax.tree.map(lambda p: p.ndim > 1, params)

    def decayed(params: Any) -> Any:
        return jax.tree.map(lambda p: given.decay_norms_and_biases or p.ndim > 1, params)

    if given.name == "sgd":
        with_decay = optax.add_decayed_weights(decay, decayed)
        return optax.chain(with_decay, optax.trace(momentum), optax.scale_by_learning_rate(rate))
    if given.name == "lars":
        return optax.lars(rate, decay, decayed, trust_ratio_mask=kernels, momentum=momentum)
    if given.name == "muon":
        dtype = jnp.bfloat16 if config.precision == "bf16" else jnp.float32
        return muon(rate, momentum, decay, decay if given.decay_norms_and_biases else 0.0, dtype)
    alias = {"adamw": optax.adamw, "lamb": optax.lamb, "lion": optax.lion}[given.name]
    return alias(rate, b1=momentum, weight_decay=decay, mask=decayed)


def _with_plain_state(inner: optax.GradientTransformationExtraArgs) -> Any:
    """With random keys as their bits, which can be saved, and types that no update changes."""

    def is_key(leaf: Any) -> bool:
        return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)

    def plain(state: Any) -> Any:
        arrays = jax.tree.map(jnp.asarray, state)
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, arrays)

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        like = jax.eval_shape(inner.init, params)
        typed = jax.tree.map(
            lambda x, y: jax.random.wrap_key_data(x) if is_key(y) else x, state, like
        )
        updates, after = inner.update(grads, typed, params, **extra)
        return updates, jax.tree.map(lambda new, old: new.astype(old.dtype), plain(after), state)

    return optax.GradientTransformationExtraArgs(lambda params: plain(inner.init(params)), update)
