"""A training job: its folder, and all that can be checked before a rank starts."""

import json
import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shardlab.data.corpus import Corpus
from shardlab.data.splits import Split, conversation_seq, split_corpus
from shardlab.data.vocabulary import Vocabulary
from shardlab.encoding import Notify
from shardlab.errors import InputError
from shardlab.model import PRESETS, Config, huggingface
from shardlab.model.hf_config import read_config
from shardlab.train import checkpoint
from shardlab.train.checkpoint import Progress
from shardlab.train.inputs import readable, tokens_of
from shardlab.train.layout import Layout
from shardlab.train.optimizers import check_optimizer
from shardlab.train.settings import Settings


@dataclass(frozen=True)
class RunFolder:
    """The folder that `--out` names. With several nodes, all of them must be able to see it."""

    path: Path

    @property
    def record(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def plot(self) -> Path:
        return self.path / "loss.png"

    def read_record(self) -> tuple[Settings, str]:
        """The run's settings and the name of its file of tokens."""
        try:
            record = json.loads(self.record.read_text())
            return Settings(**record["settings"]), Path(record["tokens"]).name
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{self.path} holds no run: its run.json cannot be read") from error

    def read_metrics(self) -> list[dict[str, float]]:
        """A row for each step. A last line with no newline was cut short by a kill: skip it."""
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]

    def require_unused(self) -> None:
        for path in (self.record, self.metrics, self.checkpoints, self.plot):
            if path.exists():
                hint = ", or add --resume to continue it" if self.record.exists() else ""
                raise InputError(f"{self.path} already has a {path.name}: use another --out{hint}")

    def lock(self) -> FileLock:
        """Keep other runs out of the folder, until this is released or the process ends."""
        lock = FileLock(self.path / ".running", thread_local=False)
        try:
            lock.acquire(timeout=3)  # ranks take a moment to follow a killed launcher
        except Timeout:
            raise InputError(f"a run is still writing to {self.path}: stop it first") from None
        return lock


@dataclass(frozen=True)
class TrainingJob:
    """Everything that a rank needs to train, after `prepare` has checked it."""

    settings: Settings
    layout: Layout
    config: Config
    pretrained: Path | None
    corpus: Corpus
    folder: RunFolder
    resume: bool
    evaluation: Corpus | None = None
    holds_out: bool = False  # `corpus` lacks some of the text
    stop_file: Path | None = None  # the launcher writes it when it gets a signal

    def claim_folder(self, step: int) -> FileLock:
        """Take the folder for this run, which goes on after `step`. Keep the lock until the end."""
        lock = self.folder.lock()
        if not self.resume:
            self.folder.require_unused()  # again: another run may have begun since the first look
        record = {
            "settings": asdict(self.settings),
            "tokens": self.corpus.path.name,
            "holds_out": self.holds_out,
            "eval_tokens": self.evaluation and self.evaluation.path.name,
        }
        checkpoint.write_atomically(self.folder.record, json.dumps(record, indent=2))
        kept = (json.dumps(row) + "\n" for row in self.folder.read_metrics() if row["step"] <= step)
        checkpoint.write_atomically(self.folder.metrics, "".join(kept))
        return lock


def prepare(
    out: str | Path,
    layout: Layout,
    *,
    resume: bool = False,
    epochs: float | None = None,
    notify: Notify = print,
    **given: Any,
) -> TrainingJob:
    """Check a job and tokenize its text. `given` has fields of `Settings`.

    A resumed run takes the other fields from its run.json.
    """
    if epochs is not None and ("steps" in given or not 0 < epochs < math.inf):
        raise InputError("give --epochs a number above 0, and leave --steps out")
    folder = RunFolder(Path(out).expanduser().absolute())
    for name in "data", "eval_data":
        if given.get(name) is not None:
            given[name] = readable(given[name], f"--{name.replace('_', '-')}")
    if given.get("model", "tiny") not in PRESETS and Path(given["model"]).expanduser().is_dir():
        given["model"] = str(Path(given["model"]).expanduser().resolve())
    resuming, record = resume and folder.record.exists(), {}
    if resuming:
        folder.lock().release()  # raises if another run is still going
        earlier, saved_tokens = folder.read_record()
        record = json.loads(folder.record.read_text()) | {"tokens": saved_tokens}
        settings = replace(earlier, **given)
        _check_same_run(earlier, settings, folder)
    else:
        folder.require_unused()
        settings = Settings(**given)
    check_optimizer(settings.optimizer, layout)

    pretrained = None if settings.model in PRESETS else huggingface.locate(settings.model)
    config = read_config(pretrained) if pretrained else PRESETS[settings.model]
    layout.fit(config, settings.batch, settings.seq)  # before the slow part
    if pretrained:
        huggingface.read_weights(pretrained)  # opens the files, and reads no tensor
    hold_out = _holds_out(settings, record, folder)

    vocabulary = Vocabulary(config.vocab, pretrained)
    tokenize = partial(tokens_of, folder.path, vocabulary, settings.encoding, notify)
    tokens = tokenize(settings.data, saved=record.get("tokens"), given_again="data" in given)
    if not resuming and "seq" not in given:
        longest = min(config.positions, config.window or config.positions)
        if seq := conversation_seq(tokens, config.vocab, longest):
            settings = replace(settings, seq=seq)

    def split(path: Path, hold_out: bool) -> Split:
        full = Corpus(path, config.vocab, settings.seq, settings.mask_documents)
        return split_corpus(full, hold_out, notify)

    corpus, held_out = split(tokens, hold_out)
    if settings.eval_data:
        saved = None if "eval_data" in given else record.get("eval_tokens")
        eval_tokens = tokenize(settings.eval_data, saved=saved, flag="--eval-data")
        held_out, _ = split(eval_tokens, hold_out=False)

    saved_at = checkpoint.latest(folder.checkpoints) if resuming else None
    done = checkpoint.describe(saved_at)[1] if saved_at else Progress()
    if epochs is not None:
        left = math.ceil((epochs * len(corpus) - done.place) / settings.batch)
        if left < 0:
            passes = done.place / len(corpus)
            raise InputError(f"{folder.path} has done {passes:.3g} epochs: use --epochs above that")
        settings = replace(settings, steps=done.step + left)
        notify(f"--epochs {epochs:g} is {settings.steps:,} steps, for {len(corpus):,} sequences.")
    if done.step > settings.steps:
        raise InputError(f"{folder.path} is at step {done.step} already: use --steps above that")
    if settings.warmup is None:
        settings = replace(settings, warmup=math.ceil(settings.steps / 20) if pretrained else 0)
    if resuming:
        settings = _continue_decay(earlier, settings, done.step)
    if resume and not resuming:
        notify(f"{folder.path} has no run to resume, so this one starts at step 1.")
    schedule, balance = layout.fit(config, settings.batch, settings.seq)
    layout = replace(layout, schedule=schedule, balance=tuple(balance))
    return TrainingJob(
        settings, layout, config, pretrained, corpus, folder, resuming, held_out, hold_out
    )


def _continue_decay(earlier: Settings, now: Settings, step: int) -> Settings:
    """If `steps` has changed, the decay goes on from the rate that it had reached at `step`."""
    if now.warmup != earlier.warmup:  # the user has asked for another schedule
        return replace(now, decay_from=None)
    if now.steps == earlier.steps or not now.warmup or step <= now.warmup:
        return now
    return replace(now, decay_from=(step, earlier.fraction_of_peak(step)))


def _holds_out(settings: Settings, record: dict[str, Any], folder: RunFolder) -> bool:
    """Whether some of `--data` is kept from training. That cannot change in the course of a run."""
    wanted = bool(settings.eval_every and not settings.eval_data)
    if record and wanted and not record.get("holds_out"):
        raise InputError(f"{folder.path} has trained on all of its text: give --eval-data as well")
    return bool(record.get("holds_out")) if record else wanted


def _check_same_run(earlier: Settings, now: Settings, folder: RunFolder) -> None:
    # The position in the data depends on the first four, and the saved state on the last.
    for name in ("model", "seq", "seed", "mask_documents", "optimizer"):
        if getattr(earlier, name) != getattr(now, name):
            flag, value = f"--{name.replace('_', '-')}", getattr(earlier, name)
            how = f"without {flag}" if value is False else f"with {flag} {value}"
            raise InputError(
                f"{folder.path} was trained {how}: leave {flag} out to resume it, or use "
                "another --out"
            )
