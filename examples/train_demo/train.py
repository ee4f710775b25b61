"""The training loop. Its schedules follow the clock, so a run ends on time on any hardware."""

import json
import math
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
from corpus import batches, spread
from mlx.utils import tree_flatten
from network import CONFIG, new_model
from objective import Batch, adapt, losses
from optimizer import Optimizer

# Shares of the run.
WARM_UP = 0.03
SPARSE_FROM = 0.3
DECAY_FROM = 0.3
ROUNDED_FROM = 0.6
CHECK_EVERY = 0.05

BALANCE_RATE = 4e-3
REPORT_SECONDS = 4
WEIGHT_FILES = 3


class Trainer:
    def __init__(self) -> None:
        self.model = new_model()
        adapt(self.model)
        self.optimizer = Optimizer(dict(tree_flatten(self.model.trainable_parameters())))
        blocks = [*self.model.layers, *self.model.mtp]
        self.routers = [block.ffn.gate for block in blocks if not block.plan.hashed]
        self.biases = [router.bias for router in self.routers]
        self.state = [self.optimizer.state, self.biases, mx.random.state]
        mx.eval(self.model.parameters(), self.optimizer.state)

    def _install(self, stacks: list[mx.array], rounded: bool) -> None:
        self.model.load_weights(self.optimizer.named(stacks, rounded), strict=False)
        for router, bias in zip(self.routers, self.biases, strict=True):
            router.bias = bias

    def step(
        self, batch: tuple, rate: mx.array, dropout: mx.array, sparse: bool, rounded: bool
    ) -> mx.array:
        """Returns the three losses, the gradient's norm and the busiest expert's load."""

        def loss(stacks: list[mx.array]) -> tuple:
            self._install(stacks, rounded)
            return losses(self.model, Batch(*batch), dropout, sparse)

        (_, parts, loads), gradients = mx.value_and_grad(loss)(self.optimizer.state["stacks"])
        norm = self.optimizer.update(gradients, rate)
        # DeepSeek's balancing needs no loss: a busy expert's bias falls, an idle one's rises.
        even = CONFIG["num_experts_per_tok"] / CONFIG["n_routed_experts"]
        for n, load in enumerate(loads):
            self.biases[n] = self.biases[n] + BALANCE_RATE * rate * mx.sign(even - load)
        return mx.concatenate([parts, mx.stack([norm, mx.stack(loads).max() / even])])

    def held_out(self, windows: np.ndarray) -> float:
        """The next-token loss of the model as it would be released."""
        self._install(self.optimizer.state["stacks"], rounded=True)
        return float(np.mean([losses(self.model, Batch.of(w))[1][0].item() for w in windows]))

    def weights(self) -> dict[str, mx.array]:
        self._install(self.optimizer.state["stacks"], rounded=False)
        return dict(tree_flatten(self.model.parameters()))


def train(
    data: Path,
    run: Path,
    *,
    seconds: float,
    epochs: float,
    batch: int,
    length: int,
    rate: float,
    dropout: float,
    heldout_batches: int,
    compile: bool,
) -> None:
    """Train, and save the float32 weights that did best on the held-out text."""
    if length % CONFIG["sliding_window"]:
        raise SystemExit(f"--length must be a multiple of {CONFIG['sliding_window']}.")
    launched = time.monotonic()
    run.mkdir(parents=True, exist_ok=True)
    mx.random.seed(0)
    arrays, rng, trainer = dict(np.load(data / "tokens.npz")), np.random.default_rng(1), Trainer()
    source = batches(arrays, batch, length + 2)
    held = spread(arrays["heldout"], heldout_batches * batch, length + 2)
    held = held.reshape(heldout_batches, batch, -1)
    step = mx.compile(trainer.step, trainer.state, trainer.state) if compile else trainer.step

    def advance(progress: float, epoch: float) -> mx.array:
        schedule = min(progress / WARM_UP + 0.02, 1, (1.01 - progress) / (1 - DECAY_FROM))
        stats = step(
            tuple(Batch.of(next(source), rng)),
            mx.array(rate * schedule),
            # Text that is seen for the first time cannot be overfitted.
            mx.array(dropout * min(epoch / 5, 1.0)),
            progress >= SPARSE_FROM,
            progress >= ROUNDED_FROM,
        )
        mx.async_eval(stats, trainer.optimizer.state, trainer.biases)
        return stats

    # One step and one check build every kernel before the clock starts.
    recent = [advance(0.0, 0.0)]
    record = {"heldout_loss": trainer.held_out(held), "tokens": 0, "seconds": 0}
    best = trainer.weights()
    started = reported = time.monotonic()
    print(f"ready in {started - launched:.1f} s, held-out {record['heldout_loss']:.3f}", flush=True)
    steps, progress, epoch, checked = 0, 0.0, 0.0, 0.0
    try:
        while progress < 1:
            recent.append(advance(progress, epoch))
            # The host builds the next step while the GPU runs this one, but gets no further ahead.
            mx.eval(recent[-2])
            steps, now = steps + 1, time.monotonic()
            epoch = steps * batch * length / arrays["prose"].size
            progress = max((now - started) / seconds, epoch / epochs)
            if now - reported >= REPORT_SECONDS:
                speed = (len(recent) - 1) * batch * length / (now - reported)
                print(f"{now - started:4.0f} s step {steps} epoch {epoch:.1f}", end=" ")
                print(_summary(np.array([s.tolist() for s in recent[:-1]]), speed), flush=True)
                recent, reported = recent[-1:], now
            if progress >= min(checked + CHECK_EVERY, 1):
                checked, loss = progress, trainer.held_out(held)
                print(f"held-out {loss:.4f} at {progress:.0%}", flush=True)
                if loss < record["heldout_loss"]:
                    best = trainer.weights()
                    record = {"heldout_loss": loss, "steps": steps, "epochs": epoch}
                    record |= {"tokens": steps * batch * length, "seconds": now - started}
    finally:
        names = sorted(best, key=lambda name: best[name].size)
        for n in range(WEIGHT_FILES):
            part = {name: best[name] for name in names[n::WEIGHT_FILES]}
            mx.save_safetensors(str(run / f"weights-{n}.safetensors"), part)
        (run / "record.json").write_text(json.dumps(record) + "\n")
        print(f"saved {record}", flush=True)


def _summary(stats: np.ndarray, speed: float) -> str:
    finite = np.isfinite(stats).all(axis=1)
    main, draft, indexer, norm, load = stats[finite].mean(0) if finite.any() else [math.nan] * 5
    return (
        f"loss {main:.3f} mtp {draft:.3f} indexer {indexer:.3f} norm {norm:.2f} load {load:.2f} "
        f"skipped {(~finite).sum()} {speed:,.0f} tokens/s {mx.get_peak_memory() / 1e9:.1f} GB"
    )
