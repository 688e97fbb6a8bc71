"""The PyTorch baseline of a sweep on a table: members vectorised with `torch.func`.

Each member has its own weights, rows and order. To PyTorch's advantage, all share one scaling and
one learning rate, and nothing is validated or saved.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from resnet_jax.baselines.torch_step import as_graph
from resnet_jax.errors import RunError
from resnet_jax.tabular.data import Rows
from resnet_jax.tabular.mlp import init_mlp
from resnet_jax.timing import WARMUP_STEPS, Method, time_steps


class Ensemble:
    def __init__(self, runs: list[Rows], device: str) -> None:
        first, config = runs[0], runs[0].config
        scaled = (first.table.values - first.mean) / first.deviation
        self._table = torch.tensor(scaled, dtype=torch.float32, device=device)
        self._train = torch.tensor(np.stack([run.train for run in runs]), device=device).long()
        self._shape = (len(runs), first.steps, config.batch_size)
        self.order = torch.zeros(self._shape, dtype=torch.long, device=device)
        self._step = torch.zeros(1, dtype=torch.long, device=device)
        models: list[Any] = [_model(run).to(device) for run in runs]
        self.params, _ = torch.func.stack_module_state(models)
        self._skeleton = models[0].to("meta")
        # Detached here: a compiled function's writes to what it detached itself are lost.
        self._detached = {name: weights.detach() for name, weights in self.params.items()}
        self._moments = {
            name: (torch.zeros_like(p), torch.zeros_like(p)) for name, p in self.params.items()
        }
        self.optimizer = torch.optim.AdamW(
            self.params.values(),
            config.optimizer.lr,
            (config.optimizer.momentum, 0.999),
            weight_decay=config.optimizer.weight_decay,
            fused=True,
            capturable=device == "cuda",
        )
        self._numbers = [self.optimizer.defaults[k] for k in ("lr", "weight_decay", "eps", "betas")]

    def shuffle(self) -> None:
        places = torch.rand(self._train.shape, device=self._train.device).argsort(dim=1)
        self.order.copy_(
            self._train.gather(1, places[:, : self.order[0].numel()]).view(self._shape)
        )

    def losses(self) -> Tensor:
        """Of each member, on its next batch."""
        return torch.func.vmap(self._loss)(self.params, self._batch())

    def step(self, losses: Callable[[], Tensor], update: Callable[[], Any]) -> Tensor:
        self.optimizer.zero_grad(set_to_none=True)
        (each := losses()).sum().backward()
        update()
        self._step += 1
        return each.detach()

    def functional_step(self) -> Tensor:
        """`step` with AdamW written out, so that the compiler can fuse it with the gradients."""
        params = self._detached
        grads, each = torch.func.vmap(torch.func.grad_and_value(self._loss))(params, self._batch())
        self._step += 1
        rate, decay, epsilon, betas = self._numbers
        first, second = (1 - beta ** self._step.float() for beta in betas)
        for name, (mean, square) in self._moments.items():
            mean.lerp_(grads[name], 1 - betas[0])
            square.lerp_(grads[name].square(), 1 - betas[1])
            change = mean / first / ((square / second).sqrt() + epsilon)
            params[name].mul_(1 - rate * decay).sub_(rate * change)
        return each

    def _loss(self, params: dict[str, Tensor], rows: Tensor) -> Tensor:
        found = torch.func.functional_call(self._skeleton, params, (rows[:, :-1],))
        return (found[:, 0] - rows[:, -1]).square().mean()

    def _batch(self) -> Tensor:
        return self._table[self.order.index_select(1, self._step % self._shape[1])[:, 0]]


def measure(mode: str, runs: list[Rows], *, on_cpu: bool) -> dict[str, float]:
    """`mode` is `eager` or, in a CUDA graph, one of these.

    `graph` has the eager kernels. `compile-graph` and `autotune-graph` compile the model and keep
    PyTorch's fused AdamW. `functional-graph` compiles all of the step.
    """
    if not on_cpu and not torch.cuda.is_available():
        raise RunError("PyTorch sees no GPU, so it cannot be compared. Install a GPU build of it.")
    torch.backends.cuda.matmul.allow_tf32 = runs[0].config.precision != "fp32"
    wait = torch.cpu.synchronize if on_cpu else torch.cuda.synchronize
    ensemble = Ensemble(runs, "cpu" if on_cpu else "cuda")
    ensemble.shuffle()
    wait()

    start, losses = time.perf_counter(), ensemble.losses
    if mode in ("compile-graph", "autotune-graph"):
        tuning = "default" if mode == "compile-graph" else "max-autotune-no-cudagraphs"
        losses = torch.compile(losses, mode=tuning, fullgraph=True)
    step: Any = functools.partial(ensemble.step, losses, ensemble.optimizer.step)
    if mode == "functional-graph":
        step = torch.compile(ensemble.functional_step, fullgraph=True)
    if mode != "eager" and not on_cpu:
        step = as_graph(step)
    for _ in range(WARMUP_STEPS):
        step()
    wait()
    compile_seconds = time.perf_counter() - start

    def epoch() -> None:
        ensemble.shuffle()
        for _ in range(runs[0].steps):
            step()

    timing = time_steps(epoch, wait, Method(3, 1 if on_cpu else 5), on_cpu=on_cpu)
    return {
        "compile_seconds": compile_seconds,
        "epoch_seconds": timing.median_ms / 1000,
        "spread": timing.spread,
        "loss": step().mean().item(),
    }


def _model(run: Rows) -> nn.Module:
    config, layers = run.config, list[nn.Module]()
    inputs = len(run.table.columns) - 1
    for drawn in init_mlp(inputs, config.model.width, config.model.depth, config.seed).values():
        layer = nn.Linear(*drawn["kernel"].shape)
        layer.load_state_dict(
            {"weight": torch.tensor(drawn["kernel"].T), "bias": torch.tensor(drawn["bias"])}
        )
        layers += [layer, nn.ReLU()]
    return nn.Sequential(*layers[:-1])
