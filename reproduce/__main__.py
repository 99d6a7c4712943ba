"""Run the published experiment, or some stages of it. Repeat the command to resume."""

import argparse
import signal
import sys

import nestrl
from nestrl.console.progress import ConsoleProgress
from nestrl.store.home import Home
from nestrl.store.profiles import parse_assignments
from reproduce import stages
from reproduce.figures import figures
from reproduce.plan import Plan

STAGES = {
    stage.__name__: stage
    for stage in (
        stages.search,
        stages.scripts,
        stages.train,
        stages.sealed,
        stages.finish,
        stages.real,
        stages.ablate,
        figures,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m reproduce", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="how many agents to train")
    parser.add_argument("--home", default="runs/reproduce")
    parser.add_argument("--until", choices=STAGES, default="figures", help="the last stage to run")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="stages to run")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be 1 or more")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        settings = nestrl.load_settings("writer", parse_assignments(args.set))
        plan = Plan(Home(args.home), settings, range(args.seeds))
        for name, stage in STAGES.items():
            if name in args.only:
                with ConsoleProgress() as progress:
                    progress.say(f"== {name}")
                    stage(plan, progress)
            if name == args.until:
                break
    except nestrl.NestrlError as error:
        parser.exit(2 if isinstance(error, nestrl.UserError) else 1, f"reproduce: {error}\n")
    except KeyboardInterrupt:
        print("Stopped. Repeat the command to resume.", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
