"""The export command."""

import rlkit
from rlkit.cli.parser import Parser
from rlkit.run.files import check_output


def run(parser: Parser, argv: list[str]) -> None:
    add = parser.add_argument
    add("path", metavar="DIR", help="a run directory, or a snapshot such as DIR/best.pt")
    add("-o", "--output", required=True, metavar="FILE", help="an .onnx file")
    add("--trusted", action="store_true", help="open a user's own classes, which runs stored code")
    args = parser.parse_args(argv)
    check_output(args.output, [".onnx"])
    # These import torch, which --help does not need.
    from rlkit.envs.recipe import EnvRecipe
    from rlkit.export.onnx import write_onnx
    from rlkit.results.loading import raw_actions_of

    policy = rlkit.load_policy(args.path, args.trusted)
    env = rlkit.load_snapshot(args.path, args.trusted).get("env")
    if isinstance(env, EnvRecipe):
        # An env that does not matter need not be installed or trusted.
        matters = env.origin.normalized or env.tasks or env.learned_by_wrappers
        file = rlkit.export_onnx(policy, args.output, env if matters else None)
    else:
        file = write_onnx(policy, args.output, raw_actions_of(policy))
    print(f"Wrote {file}")
