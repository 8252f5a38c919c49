"""The command line that the scripts share."""

import argparse
import resource
from fnmatch import fnmatch


def plain_parser(description):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def parser(description, seconds):
    made = plain_parser(description)
    made.add_argument("--seconds", type=float, default=seconds, help="of each measurement")
    made.add_argument("--alone", action="store_true", help="leave RabbitMQ out")
    return made


def add_choice(made, names, rounds):
    made.add_argument("--rounds", type=int, default=rounds, help="to take the median of")
    add_only(made, names)


def add_only(made, names):
    """`--only` becomes the list of the chosen names, in their own order."""

    def choose(text):
        patterns = text.split(",")
        for pattern in patterns:
            if not any(fnmatch(name, pattern) for name in names):
                raise argparse.ArgumentTypeError(f"{pattern!r} is none of {', '.join(names)}")
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]

    made.add_argument(
        "--only",
        type=choose,
        default="*",
        metavar="NAME,...",
        help=f"* is a wildcard: {' '.join(names)}",
    )
