"""Does `update.compile` pay? The torch engine's updates, with and without it, on one thread."""

import logging
import statistics
import time

import lightning
import torch

from ppo_lightning import PPOModule

WORK = {"64x64, minibatch 64": (64, 64), "512x512, minibatch 512": (512, 512)}


class Updates(lightning.Callback):
    def __init__(self):
        self.seconds = []

    def on_train_batch_start(self, *_):
        self._started = time.perf_counter()

    def on_train_batch_end(self, *_):
        self.seconds.append(time.perf_counter() - self._started)


def time_updates(width, batch_size, compiles):
    module = PPOModule(
        "Pendulum-v1",
        preset=None,
        total_timesteps=8 * 2048,
        seed=0,
        engine="torch",
        batch_size=batch_size,
        network={"hidden_sizes": [width, width]},
        update={"compile": compiles},
    )
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, callbacks=[updates := Updates()])
    trainer.fit(module)
    first, *later = updates.seconds
    return f"{first:.2f} | {statistics.median(later):.3f}"


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    print("| work | compiled | first update, s | later ones, s |\n" + "| --- " * 4 + "|")
    for name, work in WORK.items():
        for compiles in (False, True):
            print(f"| {name} | {compiles} | {time_updates(*work, compiles)} |", flush=True)
