"""The training loop. Every process runs it, for one run or for a sweep's vectorised runs."""

import time

from input_pipeline.errors import DataError
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.gpu.tracing import annotate
from resnet_jax.training.batches import TrainBatches
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.preemption_sync import Preempted, PreemptionSync
from resnet_jax.training.resizing import sizes_from
from resnet_jax.training.run import Run


def fit(step: TrainStep, run: Run, preemption: PreemptionHandler) -> None:
    """From any step to the last epoch, or an early stop. If preempted, it saves and raises."""
    state, hyper = run.on_devices(step)
    number, steps = run.first_step, run.steps_per_epoch
    sync = PreemptionSync(step.mesh, step.plan.steps_in_flight, preemption)

    with TrainBatches(run.windows(step), step, sync.stop_if_alone) as batches:
        # All is compiled now, so that no compiler stands between a signal and the save.
        began, sizes = time.perf_counter(), sizes_from(run.config, run.epochs_done)
        train_steps = step.compile_run(state, sizes.values())

        with run.monitored(step, time.perf_counter() - began) as trace, preemption.guarded():
            try:
                while not run.is_over:
                    epoch = run.epochs_done
                    if number == epoch * steps:
                        state = step.reset_metrics(state)

                    with batches.epoch(run.progress(number)):
                        while number < (epoch + 1) * steps:
                            trace(number, state)
                            if batches.is_due(number):
                                stop, save = sync.vote(save=run.save_is_due())
                                if stop:
                                    raise Preempted
                                if save:
                                    run.save(step.unshard(state), batches.time_spent())
                            batch = batches.fetch(number, state)
                            with annotate("step", step=number):
                                state = train_steps[sizes[epoch]](state, hyper, batch)
                            run.log_step(number, state, hyper)
                            number += 1
                        batches.drain(state)

                    trees = step.unshard(state)
                    metrics = run.evaluate(step, trees, sync)
                    run.add_epoch(trees, metrics, batches.time_spent())
                    run.save_epoch(trees)
                    run.log_epoch()
                run.wait_for_saves()

            except (Preempted, DataError) as cause:
                # After a fault in one process's data, the others are not at this step.
                if isinstance(cause, Preempted) or run.cluster.size == 1:
                    run.save(step.unshard(state), batches.time_spent(state))
                    run.wait_for_saves()
                if isinstance(cause, DataError):
                    raise
                run.cluster.barrier()
                preemption.outcome = f"Saved at step {number + run.record.step_offset:,}."
                raise preemption.error() from None
