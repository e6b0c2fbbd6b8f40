"""Lightning's private names: the state of its loops, its signal handlers, and its checkpoint callback's steps."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from grpo_lightning._compat.library import Library

lightning = Library("lightning")

model_checkpoint_steps = lightning.overriding(
    _is_skipped="_should_skip_saving_checkpoint",
    _save_best="_save_topk_checkpoint",
    _save_last="_save_last_checkpoint",
    _write="_save_checkpoint",
    _delete="_remove_checkpoint",
    _find_last="_find_last_checkpoints",
)


def is_a(value: object, class_name: str) -> bool:
    """`isinstance` by class name, because each Lightning class has a second copy in the package `pytorch_lightning`."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def is_compiled(module: object) -> bool:
    """Whether the Trainer was given `torch.compile(module)`, which it unwraps."""
    return lightning.get(module, "_compiler_ctx") is not None


def trainer_of(module: object) -> Any:
    """The Trainer that the module is attached to, or None."""
    return lightning.get(module, "_trainer")


def checkpoint_to_load(trainer: object) -> Any:
    """The checkpoint path that the Trainer will restore, or None. `trainer.ckpt_path` is set too late for `setup`."""
    run, frame = inspect.unwrap(lightning.get(type(trainer), "_run")).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not run:
        frame = frame.f_back
    return frame and frame.f_locals.get("ckpt_path")


def leave_fit() -> BaseException:
    """The only exception that ends `fit` immediately, with a normal teardown and no error."""
    return lightning.load("lightning.pytorch.utilities.exceptions._TunerExitException")()


def parse_devices(text: str) -> Any:
    return lightning.load("lightning.fabric.utilities.device_parser._normalize_parse_gpu_string_input")(text)


def forget_logged_values(trainer: Any, names: Iterable[str]) -> None:
    """Clear these metrics. Otherwise Lightning would log a metric's last value again in steps that do not log it."""
    results = lightning.get(trainer.fit_loop.epoch_loop, "_results")
    for key in results.keys() & {f"training_step.{name}" for name in names}:
        results[key].reset()


def fsdp_options(strategy: object) -> tuple[Any, Any, bool]:
    """The sizes of data and tensor parallelism, and whether each rank saves its own part of a checkpoint."""
    names = "_data_parallel_size", "_tensor_parallel_size", "_save_distributed_checkpoint"
    return tuple(lightning.get(strategy, name) for name in names)


def use_only_data_parallelism(strategy: object, size: int) -> None:
    lightning.set(strategy, _data_parallel_size=size, _tensor_parallel_size=1)


def has_named_run(wandb_logger: object) -> bool:
    return lightning.get(wandb_logger, "_wandb_init").get("id") is not None


def continue_run(wandb_logger: object, run_id: str) -> None:
    """Make the logger continue the W&B run `run_id`, unless the user gave the logger a run id."""
    if has_named_run(wandb_logger):
        return
    options = lightning.get(wandb_logger, "_wandb_init")
    if (run := lightning.get(wandb_logger, "_experiment")) is not None:
        options |= {"project": run.project, "entity": run.entity or None}
        run.finish()
    options |= {"id": run_id, "resume": "allow"}
    lightning.set(wandb_logger, _id=run_id, _experiment=None)
    vars(wandb_logger)["_attach_id"] = None


# Checkpoint files.


def is_local(path: str | os.PathLike[str]) -> bool:
    return lightning.load("lightning.fabric.utilities.cloud_io._is_local_file_protocol")(os.fspath(path))


def load_remote(url: str) -> dict[str, Any]:
    return lightning.load("lightning.fabric.utilities.cloud_io._load")(url, map_location="cpu", weights_only=True)


def load_instead(trainer: Any, path: str) -> None:
    """Make the running Trainer restore this checkpoint, and not the one that it was given."""
    connector = lightning.get(trainer, "_checkpoint_connector")
    _once(connector, "resume_start", lambda start, _, *args, **options: start(path, *args, **options))


def read_with(trainer: Any, read: Callable[[], dict[str, Any]]) -> None:
    """Make the running Trainer get its checkpoint from `read`, and not from its strategy."""
    _once(trainer.strategy, "load_checkpoint", lambda *_, **__: read())


def forget_replacements(trainer: Any) -> None:
    """Remove the method replacements that `_once` installed for an earlier run, which failed before it called them."""
    vars(trainer).pop("_run_stage", None)
    vars(trainer.strategy).pop("load_checkpoint", None)
    vars(lightning.get(trainer, "_checkpoint_connector")).pop("resume_start", None)


def _once(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """Send the next call of `owner.name` to `replacement`, whose first argument is the original method."""

    def call(*args: Any, **kwargs: Any) -> Any:
        del vars(owner)[name]
        return replacement(getattr(owner, name), *args, **kwargs)

    lightning.set(owner, **{name: call})


def slurm_resume_path(trainer: Any) -> str:
    """An unused checkpoint path from which Lightning resumes automatically under SLURM."""
    return lightning.get(trainer, "_checkpoint_connector.hpc_save_path")(trainer.default_root_dir)


def save_as_model_checkpoint_does(saver: object, trainer: Any) -> None:
    candidates = lightning.get(saver, "_monitor_candidates")(trainer)
    for step in ("_save_topk_checkpoint", "_save_last_checkpoint"):
        lightning.load(f"lightning.pytorch.callbacks.ModelCheckpoint.{step}")(saver, trainer, candidates)


def note_saved(saver: object, step: int, path: str) -> None:
    lightning.set(saver, _last_global_step_saved=step, _last_checkpoint_saved=path)


# Signals.


def users_signal_handlers(trainer: Any) -> dict[int, Any]:
    return lightning.get(trainer, "_signal_connector._original_handlers")


def note_sigterm(trainer: Any) -> None:
    lightning.set(lightning.get(trainer, "_signal_connector"), received_sigterm=True)


def cluster_environment(trainer: Any) -> Any:
    return lightning.get(trainer, "_accelerator_connector.cluster_environment")


def ranks_are_child_processes(trainer: Any) -> bool:
    """Whether the strategy is `ddp_notebook` or `ddp_spawn`, in which a parent only waits for the ranks."""
    kind = lightning.load("lightning.pytorch.strategies.launchers._MultiProcessingLauncher")
    return isinstance(trainer.strategy.launcher, kind)


# The training loop.


def around_fit_loop(trainer: Any, wrapper: Callable[[Callable[[], None]], None]) -> None:
    """Call `wrapper` with the function that runs the sanity check and all training, on every rank and launcher."""
    _once(trainer, "_run_stage", wrapper)


class BatchRunner:
    """Runs `training_step` and the backward pass for one of Lightning's batches, as often as it is asked to."""

    def __init__(self, loop: Any, optimizer: Any, index: int, arguments: Any) -> None:
        self._loop, self._optimizer, self.index, self._arguments = loop, optimizer, index, arguments

    def accumulate(self, zeroes_gradients: bool) -> None:
        """Run the batch without syncing gradients between ranks, and without an optimizer step."""
        alone = lightning.load("lightning.pytorch.loops.utilities._block_parallel_sync_behavior")
        with self._zeroing(zeroes_gradients), alone(self._loop.trainer.strategy, block=True):
            lightning.get(self._loop, "_make_closure")(self._arguments, self._optimizer, self.index)()

    def finish(self, zeroes_gradients: bool) -> Any:
        """Run the batch in Lightning's normal way, including the optimizer step if one is due."""
        with self._zeroing(zeroes_gradients):
            return type(self._loop).run(self._loop, self._optimizer, self.index, self._arguments)

    @contextmanager
    def _zeroing(self, is_wanted: bool) -> Iterator[None]:
        make = lightning.get(self._loop, "_make_zero_grad_fn")
        lightning.set(self._loop, _make_zero_grad_fn=lambda _, optimizer: make(0, optimizer) if is_wanted else None)
        try:
            yield
        finally:
            del vars(self._loop)["_make_zero_grad_fn"]


@contextmanager
def around_batches(trainer: Any, wrapper: Callable[[BatchRunner], Any]) -> Iterator[None]:
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    lightning.set(loop, run=lambda *arguments: wrapper(BatchRunner(loop, *arguments)))
    try:
        yield
    finally:
        del vars(loop)["run"]


def window_is_open(trainer: Any) -> bool:
    """Whether the latest batch leaves accumulated gradients that no optimizer step has applied."""
    is_accumulating = trainer.state.fn == "fit" and trainer.lightning_module.automatic_optimization
    return is_accumulating and lightning.get(trainer.fit_loop, "_should_accumulate")()


def epoch_is_over(trainer: Any) -> bool:
    return lightning.get(trainer.fit_loop.epoch_loop, "_num_ready_batches_reached")()


def close_window_at_epoch_end(trainer: Any) -> None:
    """End accumulation at an epoch's last batch. Under DeepSpeed, Lightning would lose an incomplete last step."""
    is_full = lightning.get(loop := trainer.fit_loop.epoch_loop, "_accumulated_batches_reached")
    lightning.set(loop, _should_accumulate=lambda: not (is_full() or epoch_is_over(trainer)))


def validation_follows_step(trainer: Any) -> bool:
    """Whether a validation is due after this step. Timed validations do not count, as ranks' clocks can disagree."""
    if lightning.get(trainer, "_val_check_time_interval") is not None or window_is_open(trainer):
        return False
    is_due = lightning.get(trainer.fit_loop.epoch_loop, "_should_check_val_fx")
    return bool(is_due(lightning.get(trainer.fit_loop, "_data_fetcher")))


def end_epoch_for_monitors(trainer: Any) -> None:
    """Tell only the checkpoint callbacks and early stopping that an epoch has ended."""
    call = lightning.load("lightning.pytorch.trainer.call._call_callback_hooks")
    call(trainer, "on_train_epoch_end", monitoring_callbacks=True)


def call_between_steps(trainer: Any, action: Callable[[], None]) -> None:
    """Run `action` after each batch, once its validation and its epoch's end are over too.

    No hook runs late enough: checkpoint callbacks, plateau schedulers and loggers all act after the last hook.
    """
    epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
    lightning.set(batches, on_advance_end=partial(_end_batch, batches, action))
    lightning.set(epochs, on_advance_end=partial(_end_epoch, epochs, action))


@contextmanager
def batch_uncounted(loop: Any, logged_steps: int = 0) -> Iterator[None]:
    """Set the counters back to their values in `on_train_batch_end`, so that a checkpoint resumes at the next batch.

    With later values, a resumed run would run the code that follows a validation, without that validation's metrics.
    """
    _count(loop, -1, -logged_steps)
    try:
        yield
    finally:
        _count(loop, 1, logged_steps)


def skip_finished_epoch(trainer: Any) -> None:
    """Make a run that resumes after an epoch's last batch start the next epoch as an uninterrupted run does.

    Otherwise Lightning may end the finished epoch again, leave the next one uncounted, or drop the loader's state.
    """
    epochs, batches = trainer.fit_loop, trainer.fit_loop.epoch_loop
    progress = epochs.epoch_progress.total
    if not (epochs.is_resuming and progress.completed == progress.ready and epoch_is_over(trainer)):
        return
    if batches.restarted_on_train_batch_end:
        _count(batches, 1, 1)
    if states := lightning.get(epochs, "_combined_loader_states_to_load"):
        lightning.get(epochs, "_combined_loader._load_state_dicts")(states)
        lightning.set(epochs, _combined_loader_states_to_load=[])
        # A restored loader's first pass may be the empty rest of the finished epoch.
        iter(lightning.get(epochs, "_data_fetcher"))
    for loop in (epochs, batches, batches.val_loop):
        loop.on_iteration_done()


def _end_batch(loop: Any, action: Callable[[], None], *args: Any) -> None:
    type(loop).on_advance_end(loop, *args)
    if not lightning.get(loop, "_is_training_done"):
        with batch_uncounted(loop, logged_steps=1):
            action()


def _end_epoch(loop: Any, action: Callable[[], None]) -> None:
    type(loop).on_advance_end(loop)
    action()


def _count(loop: Any, batches: int, logged_steps: int) -> None:
    loop.batch_progress.total.completed += batches
    loop.batch_progress.current.completed += batches
    lightning.set(loop, _batches_that_stepped=lightning.get(loop, "_batches_that_stepped") + logged_steps)


def rewind_to_step(checkpoint: dict[str, Any], steps_per_epoch: int, accumulation: int) -> None:
    """Rewrite the loop's progress to say: `global_step` whole steps are done, and nothing else has begun.

    The saved progress depends on the hook that saved it, and on `accumulate_grad_batches` at that time. If restored
    unchanged, it can make the run repeat or skip batches, or train nothing at all.
    """
    step = checkpoint["global_step"]
    epoch, step_in_epoch = divmod(step, steps_per_epoch)

    def counts(done: int, **others: int) -> dict[str, int]:
        return dict.fromkeys(("ready", "started", "processed", "completed"), done) | others

    def batches(steps: int) -> dict[str, int]:
        return counts(steps * accumulation, completed=steps * accumulation - 1)

    # Lightning reads these as "in `on_train_batch_end`, and about to start the epoch". It then runs the hooks of the
    # epoch's start and completes that batch, which is why two counters are one short.
    epochs = counts(epoch, ready=epoch + 1)
    checkpoint["loops"]["fit_loop"] |= {
        "state_dict": {},
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.state_dict": {"_batches_that_stepped": step - 1},
        "epoch_loop.batch_progress": {
            "total": batches(step),
            "current": batches(step_in_epoch),
            "is_last_batch": False,
        },
        "epoch_loop.val_loop.batch_progress": {"total": counts(0), "current": counts(0), "is_last_batch": False},
    }
