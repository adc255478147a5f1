"""`ppo-lightning play`."""

from argparse import Namespace

from ppo_lightning.launch.given import Given
from ppo_lightning.launch.parser import Parser, add_module_arguments


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--n_episodes", type=int, default=3, help="Episodes to show.")
    add_module_arguments(parser)


def run(options: Namespace, given: Given) -> None:
    from ppo_lightning.launch.modules import loaded
    from ppo_lightning.run.examiner import Examiner

    with loaded(options, given) as module:
        result = Examiner(module.live_run).show(
            list(module.group_policies.values()), options.n_episodes
        )
    for number, (total, length) in enumerate(zip(result.returns, result.lengths, strict=True), 1):
        print(f"Episode {number}: return {total:.2f} in {length:,} steps")
