"""The `ppo-lightning audit` command, which tests a checkpoint's policy before deployment."""

from argparse import Namespace

from ppo_lightning.cli.launch.config import MergedConfig
from ppo_lightning.cli.launch.parser import Parser, add_module_arguments, argument_type
from ppo_lightning.settings.options import N_EPISODES
from ppo_lightning.settings.rules import KEYWORDS, ParsingRule


def add_arguments(parser: Parser) -> None:
    """Add the options of `audit` to its parser."""
    for flag, example, explanation in (
        ("--vary", "{g: [8, 12]}", "Keywords of the environment, each with the values to try"),
        ("--baselines", "{rule: package.function}", "Named functions to compare the policy with"),
    ):
        parser.add_argument(
            flag,
            action="append",
            type=argument_type(ParsingRule(f"a mapping such as '{example}'", KEYWORDS.parse)),
            default=[],
            metavar="MAPPING",
            help=f"{explanation}, such as '{example}'. May be repeated.",
        )
    parser.add_argument("--out", help="The .html file to write the report to.")
    parser.add_argument(
        "--n_episodes",
        type=argument_type(N_EPISODES),
        help="Episodes for each row. By default, their length decides.",
    )
    add_module_arguments(parser)


def run(options: Namespace, given: MergedConfig) -> None:
    """Audit the checkpoint's policy, print the scores and the findings, and write any page."""
    from ppo_lightning.cli.launch.modules import loaded_module
    from ppo_lightning.tools.audit.auditing import audit

    vary, baselines = (
        {key: value for mapping in mappings for key, value in mapping.items()}
        for mappings in (options.vary, options.baselines)
    )
    with loaded_module(options, given) as module:
        print(audit(module, vary, baselines, options.out, n_episodes=options.n_episodes))
    if options.out:
        print(f"Wrote {options.out}")
