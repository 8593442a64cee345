"""One rank's run: from the last checkpoint, step by step, to the result or to a signal."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from meshfit.diagnosis.events import Kind
from meshfit.errors import RunError
from meshfit.runtime.checkpoints.keeper import Keeper
from meshfit.runtime.checkpoints.loading import load_newest
from meshfit.runtime.checkpoints.manifest import Manifest, Position, checkpoint_path
from meshfit.runtime.checkpoints.saver import Saver, Shelf
from meshfit.runtime.data.corpus import Corpus
from meshfit.runtime.folder.identity import identity, same_order
from meshfit.runtime.folder.metrics_log import MetricsLog
from meshfit.runtime.folder.monitor import Monitor
from meshfit.runtime.folder.run_folder import RunFolder
from meshfit.runtime.huggingface.export import export_adapters, export_model, model_files
from meshfit.runtime.ranks import heap
from meshfit.runtime.ranks.pulse import PATIENCE_S
from meshfit.runtime.ranks.world import World
from meshfit.runtime.run import Emit, Note, Resumed, Run, Status, StepRecord
from meshfit.runtime.trainer import NotFiniteError, Trainer
from meshfit.units import plural

# Without --hang-timeout. The first step also connects the ranks, and loads kernels.
_SILENCE_S, _LEAST_PATIENCE_S, _FIRST_PATIENCE_S, _PATIENCE_STEPS = 30.0, 60.0, 600.0, 10


class _Word(NamedTuple):
    """What each rank tells the others after a step. The greatest of each counts."""

    peak_memory_gib: float
    host_gib: float
    disk_gib: float
    step_s: float
    stop: float  # A signal's number.
    saves: float
    tests_links: float


def train_rank(run: Run, world: World, emit: Emit) -> int:
    """Gives the step that the run went on from."""
    request, folder = run.request, RunFolder(run.request.out)
    world.pulse.silence_s = request.hang_timeout or world.pulse.silence_s
    world.pulse.last_words = folder.log_end
    loop = _Loop(run, world, emit)
    done = loop.trainer.position.step
    with _tensorboard(run, world, done) as log:
        loop.run(log)
    world.pulse.step = 0
    world.pulse.begin("writing the model", PATIENCE_S)
    emit(Status("Writing the model"))
    saved = checkpoint_path(folder.checkpoints, run.steps)
    precision = request.save_dtype or run.plan.job.precision
    model = loop.trainer.model
    loop.trainer.store.memory.close()  # The result may need the scratch file's room.
    heap.give_back()
    if model.adapters and not request.merge:
        export_adapters(saved, model.adapters, folder.model, precision, world)
    else:
        merged = (model.adapters, run.inputs.weights) if model.adapters else None
        export_model(saved, model.whole, folder.model, precision, world, merged)
    return done


class _Loop:
    def __init__(self, run: Run, world: World, emit: Emit) -> None:
        self._run, self._world, self._emit = run, world, emit
        self._folder = folder = RunFolder(run.request.out)
        world.pulse.begin("loading the weights")
        emit(Status("Loading the weights"))
        self.trainer = trainer = Trainer(run, world)
        self._job = identity(run.request, run.inputs, run.plan.job)
        position = self._load()
        self._metrics: MetricsLog | None = None
        shelf = Shelf(folder.checkpoints, run.request.keep_checkpoints, {})
        if world.rank == 0:
            self._metrics = MetricsLog(folder.metrics, position.step)
            files = model_files(run, trainer.model.adapters)
            shelf = shelf._replace(files=files, prepare=self._metrics.sync)
            ranks = plural(world.size, "rank")
            folder.log("start", f"Started after step {position.step:,}, on {ranks}.")
        self._saver = Saver(world, trainer.store, shelf)
        self._keeper = Keeper(
            self._saver, shelf.root, trainer.prediction, world.rank, self._teller("checkpoint")
        )
        self._monitor = Monitor(world, trainer.prediction, folder.timings, self._teller("slow"))
        self._slowest_s, self._patience_s = (
            0.0,
            max(_FIRST_PATIENCE_S, run.request.hang_timeout or 0),
        )
        emit(Resumed(position.step))
        trainer.start(position)

    def _teller(self, kind: Kind) -> Callable[[str], None]:
        def tell(text: str) -> None:
            if self._world.rank == 0:
                self._folder.log(kind, text)
                self._emit(Note(text))

        return tell

    def _load(self) -> Position:
        root, keep = self._folder.checkpoints, self._run.request.keep_checkpoints
        self.trainer.load_base()
        saved = load_newest(self._world, self.trainer.store, root, keep, self._teller("checkpoint"))
        if saved is None:
            self.trainer.load_first_weights()
            return Position()
        return Position(step=saved.step, samples=saved.samples * same_order(saved.job, self._job))

    def run(self, log: Callable[[StepRecord], None]) -> None:
        request, pulse, last = self._run.request, self._world.pulse, self._run.steps
        self._emit(Status("Training"))
        pulse.saves_first, pulse.silence_s = True, request.hang_timeout or _SILENCE_S
        for step in range(self.trainer.position.step + 1, last + 1):
            pulse.patience_s = self._patience_s
            try:
                record, word = self._step(step)
            except NotFiniteError:
                with self._patiently("waiting for its checkpoint"):
                    self._saver.finish()
                raise
            with self._patiently("writing its metrics"):
                if self._metrics:
                    self._metrics.append(record)
                    log(record)
                    self._emit(record)
            ends = step == last or bool(word.stop)
            if ends:
                self._save(ends=True)
            with self._patiently("testing the links"):
                if word.tests_links:
                    self._monitor.test_links()
                self._monitor.review(ends, disk_is_busy=self._saver.busy)
            if word.saves and not ends:
                self._save(ends=False)
            if word.stop and step < last:
                raise RunError(
                    f"Interrupted by {signal.Signals(int(word.stop)).name}. Step {step:,} is "
                    "saved, and the same command resumes the run."
                )
        pulse.saves_first = False

    def _step(self, step: int) -> tuple[StepRecord, _Word]:
        request, first = self._run.request, self._world.rank == 0
        record = self.trainer.step(self._release)
        due = self._keeper.is_due()  # It also reports a save that has failed.
        saves = step % request.save_every == 0 if request.save_every else first and due
        stop, tests = self._world.pulse.stop, self._monitor.suspects_links
        sizes = record.peak_memory_gib, record.host_gib or 0, record.disk_gib or 0
        own = _Word(*sizes, record.step_s, stop, saves, tests)
        words, times = self._share([*own, *self.trainer.times]).tensor_split([len(own)], dim=1)
        word = _Word(*words.amax(0).tolist())
        if self.trainer.expected:
            self._monitor.add(record, times.T.tolist(), self.trainer.expected)
        # It follows the slowest recent step, since lengths vary.
        self._slowest_s = max(word.step_s, 0.9 * self._slowest_s)
        # A new shape may have to be compiled at any step.
        least_s = _FIRST_PATIENCE_S if self._run.plan.compiled else _LEAST_PATIENCE_S
        usual_s = max(least_s, _PATIENCE_STEPS * self._slowest_s)
        self._patience_s = max(request.hang_timeout or usual_s, 2 * self._slowest_s)
        # A signal's grace period is for the save.
        scores = step % (request.eval_every or self._run.steps) == 0 and not word.stop
        if (held_out := self._run.inputs.eval_corpus) and (scores or step == self._run.steps):
            record = record.replace(eval_loss=self.trainer.evaluate(Corpus(held_out)))
        if self._run.plan.offloads:
            record = record.replace(host_gib=word.host_gib, disk_gib=word.disk_gib)
        return record.replace(peak_memory_gib=word.peak_memory_gib), word

    def _share(self, own: list[float]) -> torch.Tensor:
        """[ranks, values], in the one collective that recording adds to a step."""
        pulse, rows = (
            self._world.pulse,
            torch.empty(self._world.size, len(own), dtype=torch.float64),
        )
        pulse.waits_for = "the step's end"
        dist.all_gather(list(rows), torch.tensor(own, dtype=torch.float64))
        pulse.waits_for = ""
        return rows

    def _save(self, ends: bool) -> None:
        if ends:
            self._emit(Status("Saving a checkpoint"))
        if self._run.plan.offloads:
            heap.give_back()
        manifest = Manifest(**dict(self.trainer.position), steps=self._run.steps, job=self._job)
        with self._patiently("saving"), self.trainer.stopwatch.phase("saving", "saving"):
            self._keeper.save(manifest, ends)

    def _release(self) -> None:
        with self._patiently("waiting for its checkpoint"):
            self._saver.release()

    @contextlib.contextmanager
    def _patiently(self, doing: str) -> Iterator[None]:
        """For what a busy disk or a paused terminal may hold up."""
        self._world.pulse.begin(doing, PATIENCE_S)
        yield
        self._world.pulse.begin("between steps", self._patience_s)


@contextlib.contextmanager
def _tensorboard(run: Run, world: World, done: int) -> Iterator[Callable[[StepRecord], None]]:
    if not run.request.tensorboard or world.rank:
        yield lambda _: None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(run.request.out / "tensorboard"), purge_step=done + 1) as writer:

        def log(record: StepRecord) -> None:
            for name, value in record.model_dump(exclude={"step"}, exclude_none=True).items():
                writer.add_scalar(name, value, record.step)

        yield log
