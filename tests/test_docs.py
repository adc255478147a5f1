"""The code in the README, the docs and the notebooks runs."""

import dataclasses
import inspect
import json
import re
import shlex
import sys
from pathlib import Path

import gymnasium
import nbformat
import pytest
import wandb
from lightning import Callback, Trainer
from nbclient import NotebookClient

from ppo_lightning import PPOModule, audit, compare, tune
from ppo_lightning.cli import main
from ppo_lightning.settings.options import Settings
from ppo_lightning.settings.rules import fields_of
from ppo_lightning.tools.search import workers
from tests.support.processes import in_new_process
from tests.support.running import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks_of(page):
    """Blocks marked `sh` install or launch, and are left out."""
    return re.findall(r"^```(python|bash|yaml)\n(.*?)^```", page.read_text(), re.M | re.S)


def run_page(page):
    """Each fit stops after one rollout. A block that starts with a file's name is that file."""
    namespace, fit = {"__name__": "__main__"}, Trainer.fit

    class StopAtOnce(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = True

    def fit_briefly(trainer, *args, **kwargs):
        trainer.callbacks.append(StopAtOnce())
        fit(trainer, *args, **kwargs)

    Trainer.fit, workers._START_METHOD = fit_briefly, "fork"
    sys.path.append(str(Path.cwd()))
    Path("configs").symlink_to(ROOT / "configs")
    for language, code in blocks_of(page):
        if name := re.match(r"# (\w+\.\w+)\n", code):
            Path(name[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
        else:
            for line in code.splitlines():
                program, *args = shlex.split(line, comments=True)
                assert program == "ppo-lightning"
                # The manual says that Gymnasium-Robotics needs Gymnasium 1.2.
                if not ("gymnasium_robotics" in line and gymnasium.__version__.startswith("1.1.")):
                    main(args)
    wandb.teardown()
    return "finished"


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    assert in_new_process(run_page, page) == "finished"


def anchors_of(page):
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = [re.sub(r"[^\w -]", "", h.lower()) for h in re.findall(r"(?m)^#+ (.*)", text)]
    return {*(h.replace(" ", "-") for h in headings), *re.findall(r'<a id="(.*?)"', text)}


def test_links_lead_somewhere():
    links = [
        (page.name, page.parent / (path or page.name), anchor)
        for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md")
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text())
    ]
    assert len(links) > 10
    assert [link for link in links if not link[1].exists()] == []
    assert [link for link in links if link[2] and link[2] not in anchors_of(link[1])] == []


def test_the_settings_page_has_every_default():
    listed = re.findall(r"^\| `(\S+)` \| `(.*?)` \|", (ROOT / "docs/settings.md").read_text(), re.M)
    defaults = {
        name: "{}" if field.default is dataclasses.MISSING else json.dumps(field.default).strip('"')
        for name, field in fields_of(Settings, "")
    }
    assert dict(listed) == defaults


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_the_notebooks_run(path, tmp_path):
    notebook = nbformat.read(path, 4)
    assert any(cell.get("outputs") for cell in notebook.cells), "commit it with its outputs"
    for cell in notebook.cells:
        cell.source = re.sub(r"(?m)^STEPS = .*", "STEPS = 3000", cell.source)
    Path("configs").symlink_to(ROOT / "configs")
    (folder := tmp_path / "notebooks").mkdir()
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    printed = "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", []))
    assert "Warning" not in printed
    assert not path.name.startswith("1-") or re.search(r"100%\|█+\| .* steps/s", printed)


def test_the_reference_explains_every_argument():
    methods = [
        getattr(PPOModule, name)
        for name, member in vars(PPOModule).items()
        if name[0] != "_"
        and getattr(member, "__doc__", None)
        and callable(getattr(PPOModule, name))
        if not name.startswith(("on_", "test_"))
    ]
    assert len(methods) > 12
    unexplained = [
        (function.__name__, name)
        for function in (*methods, audit, tune, compare)
        for name in inspect.signature(function).parameters
        if name != "self" and not re.search(rf"^ +\**{name}: ", function.__doc__, re.M)
    ]
    assert unexplained == []
