"""An audit's page, written from Python and from the command."""

import functools
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict

from ppo_lightning import PPOModule, audit
from tests.support.command import CARTPOLE, LAST, RUN, run
from tests.support.envs import UNIT, Bandit
from tests.support.running import as_tested, small

MARKUP = '"><img src=x>&amp;'


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_loads_nothing_and_shows_users_text_as_text():
    def make(**_):
        seen = Dict({MARKUP: UNIT, f"{MARKUP}image": Box(0, 255, (36, 36, 3), np.uint8)})
        return Bandit(seen, Dict({MARKUP: UNIT}), lambda _, action: action[MARKUP][0], length=4)

    make.__name__ = MARKUP
    rules = {f"{MARKUP}rule": lambda _: {MARKUP: [1]}}
    module = small(functools.partial(make))
    result = audit(module, {MARKUP: [MARKUP]}, rules, "new/page.html", n_episodes=4)
    page = Parsed("new/page.html")
    assert not {"img", "script", "link"} & {*page.tags} and not {"src", "href"} & page.attributes
    # The returns, the action, the inputs and the image.
    assert page.tags.count("svg") == 4
    expected = {*result.findings, *result.rows(), *result.importance, *result.actions}
    assert any(MARKUP in one for one in result.findings) and expected <= {*page.texts}
    assert f"Audit of {MARKUP}, after 0 steps" in page.texts
    assert str(result.worst_episodes[0].seed) in page.texts


def push_left(_):
    return 0


def test_the_command_prints_the_scores_and_writes_the_page(capsys, refusal):
    run(CARTPOLE)
    capsys.readouterr()
    command = f"audit --ckpt_path {RUN} --n_episodes 3"
    vary = "--vary '{max_episode_steps: [5]}' --vary '{sutton_barto_reward: [true]}'"
    run(f"{command} {vary} --baselines '{{left: {__name__}.push_left}}' --out page.html")
    printed = capsys.readouterr()
    scores = dict(line.split()[:2] for line in printed.out.splitlines() if line.startswith("  "))
    tested = as_tested(PPOModule.load_from_checkpoint(LAST), 3).mean_return
    assert scores["nominal"] == f"{tested:.3g}"
    assert (scores["max_episode_steps=5"], scores["sutton_barto_reward=True"]) == ("5", "-1")
    assert "12/12" in printed.err and "left" in Parsed("page.html").texts
    assert "argument 'gravity'" in refusal(f"{command} --vary '{{gravity: [8]}}'")
    assert "a mapping such as" in refusal(f"{command} --vary gravity=8")
