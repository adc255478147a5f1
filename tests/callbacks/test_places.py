"""Each run saves into a place of its own, and goes on there."""

import collections
import shutil
from pathlib import Path

import fsspec
import lightning
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from ppo_lightning import PPOModule
from tests.support.command import CARTPOLE, LAST, run
from tests.support.envs import Counter
from tests.support.running import fit, fit_and_save, small, trainer, watch, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*(is not empty|dirpath has changed)")
EVALUATED = {"evaluation": {"every": 128, "n_episodes": 1}}


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("*.ckpt")}


def steps_in(path):
    return PPOModule.load_from_checkpoint(path).env_steps


def shared_saver():
    saver = ModelCheckpoint("mine", save_last=True)
    return lambda: ([saver], {})


SHARING = {
    "no logger": ("checkpoints", lambda: lambda: ([], {})),
    "dirpath": ("mine", lambda: lambda: ([ModelCheckpoint("mine")], {})),
    "save_last": (
        "mine",
        lambda: (
            lambda: ([ModelCheckpoint("mine", save_last=True, enable_version_counter=False)], {})
        ),
    ),
    "one saver": ("mine", shared_saver),
    "version": (
        "logs/version_3/checkpoints",
        lambda: lambda: ([], {"logger": CSVLogger(".", "logs", version=3)}),
    ),
}


@pytest.mark.parametrize("how", SHARING)
def test_equal_runs_in_one_folder_all_survive(how):
    folder, options, kept = Path(SHARING[how][0]), SHARING[how][1](), {}
    for place in (folder, folder / "run_2", folder / "run_3"):
        savers, others = options()
        fit_and_save(module := small(**EVALUATED), ".", *savers, **others)
        assert Path(module.trainer.checkpoint_callback.best_model_path).parent.samefile(place)
        assert steps_in(place / "last.ckpt") == steps_in(place / "best.ckpt") == 128
        assert {path: path.read_bytes() for path in kept} == kept
        kept |= files_in(place)


@pytest.mark.parametrize("how", ["path", "copy", "last", "module", "trainer", "loaded"])
def test_a_run_goes_on_in_its_own_place(how):
    def module(seed):
        return small(total_timesteps=256, seed=seed)

    own = module(1)
    paths = [fit_and_save(one, ".", max_epochs=1) for one in (module(0), own, module(2))]
    before = [path.read_bytes() for path in paths]
    if how == "trainer":
        own.trainer.fit_loop.max_epochs = 2
        own.trainer.fit(own)
    elif how in ("module", "loaded"):
        fit_and_save(own if how == "module" else PPOModule.load_from_checkpoint(paths[1]), ".")
    else:
        sources = {"path": paths[1], "copy": shutil.copy(paths[1], "copy.ckpt"), "last": "last"}
        fit_and_save(module(1), ".", ckpt_path=sources[how])
    assert sorted(Path("checkpoints").rglob("*.ckpt")) == paths
    assert [path.read_bytes() in before for path in paths] == [True, False, True]
    assert steps_in(paths[1]) == 256


def test_a_test_of_last_scores_the_modules_own_run():
    fit_and_save(trained := small(seed=1), ".")
    fit_and_save(small(seed=2), ".")
    fit_and_save(later := small(seed=3), ".")
    for expected in (trained, later):
        module = small(seed=expected.settings.seed, evaluation={"n_episodes": 1})
        trainer(enable_checkpointing=True).test(module, ckpt_path="last", verbose=False)
        assert torch.equal(weights(module), weights(expected))


def test_a_checkpoint_that_names_no_run_goes_on_in_place_and_spares_others():
    checkpoint = torch.load(path := fit_and_save(small(), "."))
    checkpoint["callbacks"]["ppo_lightning"].pop("run", None)
    torch.save(checkpoint, path)
    assert fit_and_save(small(), ".") != path
    assert fit_and_save(PPOModule.load_from_checkpoint(path, total_timesteps=256), ".") == path


def test_an_earlier_checkpoint_branches_off_and_a_later_one_goes_on():
    def train(steps, **options):
        saver = ModelCheckpoint("mine", "{step}", save_top_k=-1)
        fit_and_save(small(total_timesteps=steps), ".", saver, **options)

    train(384)
    before = files_in("mine")
    train(256, ckpt_path="mine/step=1.ckpt")
    assert files_in("mine") == before and steps_in("mine/run_2/last.ckpt") == 256
    # As after a kill between two saves of last.ckpt.
    shutil.copy("mine/step=1.ckpt", "mine/last.ckpt")
    train(512, ckpt_path="mine/step=3.ckpt")
    assert steps_in("mine/last.ckpt") == 512


def test_a_fit_beside_one_in_progress_takes_the_next_place():
    class Second(Callback):
        def on_train_start(self, *_):
            self.path = fit_and_save(small(total_timesteps=256), ".")

    first = fit_and_save(small(), ".", second := Second())
    assert (steps_in(first), steps_in(second.path)) == (128, 256)


def test_a_second_fit_of_a_module_keeps_a_better_best():
    rewards = [2.0]
    module = small(lambda: Counter(reward=rewards[0]), total_timesteps=256, **EVALUATED)
    last = fit_and_save(module, ".", max_epochs=1)
    rewards[0] = 1.0
    fit_and_save(module, ".")
    assert (steps_in(last), steps_in(last.with_name("best.ckpt"))) == (256, 128)


def test_a_link_called_last_does_not_lead_a_save_into_another_file():
    saver = ModelCheckpoint("mine", "{step}", save_last="link", every_n_epochs=1, save_top_k=-1)
    fit_and_save(small(total_timesteps=256), ".", saver)
    assert not Path("mine/last.ckpt").is_symlink() and steps_in("mine/last.ckpt") == 256


def test_runs_in_remote_storage_survive_too(tmp_path):
    root = f"memory://{tmp_path.name}"
    for steps in (128, 256):
        fit_and_save(small(total_timesteps=steps), root)
    assert steps_in(f"{root}/checkpoints/last.ckpt") == 128
    assert steps_in(f"{root}/checkpoints/run_2/last.ckpt") == 256
    fsspec.filesystem("memory").rm(root, recursive=True)


@pytest.mark.parametrize("spelling", ["~", "file://{}"])
def test_a_home_folder_and_a_file_url_are_understood_everywhere(spelling, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    url, settings = spelling.format(home), {"engine": "torch"}
    fit(small(**settings)).trainer.save_checkpoint(f"{url}/a.ckpt")
    fit_and_save(small(**settings), f"{url}/root")
    fit_and_save(small(**settings), ".", ModelCheckpoint(f"{url}/mine"))
    fit_and_save(small(**settings), ".", logger=CSVLogger(url, "logs"))
    run(f"{CARTPOLE} --model.engine torch --trainer.default_root_dir {url}/runs")
    run(f"fit --ckpt_path {url}/{LAST} --model.total_timesteps 384")
    assert list(tmp_path.iterdir()) == [home] and steps_in(home / LAST) == 384
    for folder in ("root/checkpoints", "mine", "logs/version_0/checkpoints"):
        assert steps_in(home / folder / "last.ckpt") == steps_in(home / "a.ckpt") == 128


def test_the_command_refuses_a_remote_root(refusal):
    assert "on this machine" in refusal(f"{CARTPOLE} --trainer.default_root_dir memory://runs")


class KeepsObjects(Callback):
    def state_dict(self):
        return {
            "recent": collections.deque([Path("a")]),
            "counts": collections.defaultdict(int, a=1),
        }


def test_a_checkpoint_with_objects_resumes_once_it_is_trusted(refusal):
    run(f"{CARTPOLE} --trainer.max_epochs 1 --trainer.callbacks {__name__}.KeepsObjects")
    assert "--weights_only false" in refusal(f"fit --ckpt_path {LAST}")
    run(f"fit --ckpt_path {LAST} --weights_only false --trainer.callbacks {__name__}.KeepsObjects")
    run(f"test --ckpt_path {LAST} --weights_only false --model.evaluation.n_episodes 1")
    assert PPOModule.load_from_checkpoint(LAST, weights_only=False).env_steps == 256


@pytest.mark.parametrize(("seed", "goes_on"), [(0, True), (1, False)])
def test_an_exception_checkpoint_resumes_only_the_same_program(seed, goes_on):
    def steps_taken(**settings):
        saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(".")
        return len(watch(small(**settings), saver, enable_checkpointing=True).rollouts)

    assert steps_taken() == 1
    assert steps_taken(seed=seed, total_timesteps=256) == (1 if goes_on else 2)
