"""Shows one progress bar over `total_timesteps`, or plain lines if there is no terminal."""

import sys
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar, TQDMProgressBar
from tqdm import tqdm

from ppo_lightning.run.live import LiveRun

_LINE_SECONDS = 5
_FIELDS = "{n:,}/{total:,} steps{postfix}, {speed} steps/s, {remaining} left"


class _Bar(tqdm):
    """A tqdm bar with a `speed` field, which is the rate as a whole number of steps per second."""

    @property
    def format_dict(self) -> dict[str, Any]:
        fields = super().format_dict
        rate = fields["rate"] or (fields["n"] - fields["initial"]) / max(fields["elapsed"], 1e-9)
        return fields | {"speed": f"{rate:,.0f}"}


def replace_progress_bar(callback: Callback, run: LiveRun) -> Callback:
    """Return a `BudgetProgressBar` in place of a stock progress bar, and any other callback as is.

    Lightning's bars show one epoch, which here is only one batch long.
    """
    if type(callback) not in (TQDMProgressBar, RichProgressBar, BudgetProgressBar):
        return callback
    assert isinstance(callback, TQDMProgressBar | RichProgressBar | BudgetProgressBar)
    return BudgetProgressBar(run, callback.refresh_rate)


class BudgetProgressBar(ProgressBar):
    """Shows a fit's progress in environment steps, with its speed and its latest returns.

    A `refresh_rate` of 0 shows nothing.
    """

    def __init__(self, run: LiveRun, refresh_rate: float) -> None:
        super().__init__()
        self._run, self.refresh_rate = run, refresh_rate
        self._enabled = bool(refresh_rate)
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = bool(self.refresh_rate)

    def print(self, *args: Any, **kwargs: Any) -> None:
        with tqdm.external_write_mode():
            print(*args, **kwargs)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._first_step = self._shown_step = self._run.state.env_steps
        self._shown_at = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Jupyter is no terminal, but redraws a line as one does.
        if not (sys.stdout.isatty() or "ipykernel" in sys.modules):
            is_first = self._shown_step == self._first_step
            if is_first or time.monotonic() - self._shown_at >= _LINE_SECONDS:
                self._print_line(trainer)
        elif self._enabled:
            self._draw(trainer)

    def _draw(self, trainer: Trainer) -> None:
        """Update the bar in a terminal or a notebook, creating it on the first call."""
        # The last rollout is collected whole, and may pass the budget.
        total = max(self._run.settings.total_timesteps, self._run.state.env_steps)
        if self._bar is None:
            # Made after the first rollout, so that compiling does not distort the estimate.
            self._bar = _Bar(
                total=total,
                initial=self._run.state.env_steps,
                file=sys.stdout,
                dynamic_ncols=True,
                bar_format="{percentage:3.0f}%|{bar}| " + _FIELDS,
            )
        self._bar.total = total
        self._bar.set_postfix_str(self._scores(trainer), refresh=False)
        self._bar.update(self._run.state.env_steps - self._bar.n)
        self._shown_step = self._run.state.env_steps

    def _print_line(self, trainer: Trainer) -> None:
        """Print the progress as a plain line, if there has been any since it was last shown."""
        steps, budget, now = (
            self._run.state.env_steps,
            self._run.settings.total_timesteps,
            time.monotonic(),
        )
        if self._enabled and steps > self._shown_step:
            parts = [f"{steps:,}/{budget:,} steps", self._scores(trainer)]
            # The first rollout's time includes compiling, and says nothing of the rest.
            if self._shown_step > self._first_step:
                rate = (steps - self._shown_step) / (now - self._shown_at)
                left = tqdm.format_interval(max(budget - steps, 0) / rate)
                parts += [f"{rate:,.0f} steps/s", f"{left} left"]
            print(", ".join(filter(None, parts)), flush=True)
        self._shown_step, self._shown_at = steps, now

    def _scores(self, trainer: Trainer) -> str:
        """Return the latest returns and the user's progress-bar metrics as text."""
        names = {"rollout/ep_rew_mean": "return", "eval/mean_reward": "evaluation"}
        if self._run.are_rivals:
            names = {
                "rollout/against_pool": "against the pool",
                "eval/against_random": "against random",
            }
        shown: dict[str, Any] = {
            name: trainer.callback_metrics.get(key) for key, name in names.items()
        }
        shown |= trainer.progress_bar_metrics
        return ", ".join(
            f"{name} {float(value):.5g}" for name, value in shown.items() if value is not None
        )

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._print_line(trainer)
        self._close()

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
