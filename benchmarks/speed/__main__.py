"""`python -m benchmarks.speed [CASES]` and `python -m benchmarks.speed corruptions`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed.cases import CASES
from benchmarks.speed.compare import compare_cases
from benchmarks.speed.corruptions import compare_corruptions

_PROGRAM = "python -m benchmarks.speed"


def build_cases_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        _PROGRAM,
        description="Times tecajax and PyTorch on the same random weights and images.",
        epilog=f"`{_PROGRAM} corruptions` times the corruptions instead.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "patterns",
        nargs="*",
        metavar="CASE",
        help="Case names, or patterns such as 'resnet50-*'. Default: all, which takes over three "
        "hours on two cores.",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="The compute type of tecajax. PyTorch stays in float32. Default: %(default)s.",
    )
    parser.add_argument(
        "--together",
        dest="group_size",
        metavar="INT",
        type=int,
        default=1,
        help="The number of cases that start and compile concurrently. Steps are still timed one "
        "case at a time, but above 1 the first prediction is not timed. Default: %(default)s.",
    )
    parser.add_argument(
        "--cache-dir",
        dest="cache_directory",
        metavar="DIRECTORY",
        type=Path,
        help="Keeps each case's weights and tecajax's compilations for later runs. The first "
        "prediction without a cache is then not timed. Default: a temporary directory.",
    )
    for flag, default, description in (
        ("--quick", False, "Runs only eager PyTorch, and tecajax with the commands' allocator."),
        ("--same-allocator", False, "Applies the commands' allocator settings to PyTorch too."),
        ("--gpu", False, "Runs both implementations on the first NVIDIA GPU."),
        ("--tf32", True, "On a GPU, both implementations multiply float32 in TF32."),
        ("--list", False, "Prints the case names and exits."),
    ):
        text = f"{description} Default: {'on' if default else 'off'}."
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=default, help=text)
    return parser


def build_corruptions_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"{_PROGRAM} corruptions",
        description="Times the 15 standard corruptions in tecajax and imagecorruptions-imaug.",
        allow_abbrev=False,
    )
    parser.add_argument("--data-dir", type=Path, required=True, help="A directory of photos.")
    parser.add_argument(
        "--samples",
        type=int,
        default=16,
        help="The number of timed photos, after one for warm-up. Default: %(default)s.",
    )
    parser.add_argument(
        "--severity", type=int, default=5, help="The severity, from 1 to 5. Default: %(default)s."
    )
    return parser


def main(arguments: Sequence[str]) -> None:
    if arguments and arguments[0] == "corruptions":
        compare_corruptions(**vars(build_corruptions_parser().parse_args(arguments[1:])))
        return
    options: dict[str, Any] = vars(build_cases_parser().parse_intermixed_args(arguments))
    if options.pop("list"):
        print(*(case.name for case in CASES), sep="\n")
    else:
        compare_cases(**options)


if __name__ == "__main__":
    main(sys.argv[1:])
