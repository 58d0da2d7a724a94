"""Dispatches to a command, and reports each expected error as one line on standard error."""

import importlib.metadata
import sys
import warnings
from collections.abc import Sequence

import jax

from tecajax.cli.benchmarks import Ctta, Domainbed, Ptta, Tttflow
from tecajax.cli.command import Command
from tecajax.cli.compilation_cache import enable_compilation_cache
from tecajax.cli.corrupt import Corrupt
from tecajax.cli.hosts import exit_if_distributed
from tecajax.cli.parser import parse_command
from tecajax.cli.predict import Enhance, Predict
from tecajax.cli.report import Report
from tecajax.cli.train import TrainClassifier, TrainEnhancer, TrainFlow
from tecajax.errors import InputError, check_choice, summarize_error
from tecajax.methods.user_methods import is_from_user_code

_COMMAND_CLASSES: tuple[type[Command], ...] = (
    *(Predict, Enhance, Ctta, Ptta, Domainbed, Tttflow, Report),
    *(Corrupt, TrainClassifier, TrainEnhancer, TrainFlow),
)
COMMANDS = {command.get_name(): command for command in _COMMAND_CLASSES}
_OUT_OF_MEMORY = (
    "The {} ran out of memory ({}): "
    "lower --batch-size, the image size, or a count given with --set."
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command that `arguments` name. `None` means the arguments of this process."""
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: tecajax COMMAND [--help] [flags]\n       tecajax --version\n")
        for name, command in COMMANDS.items():
            print(f"  {name:18}{command.__doc__}")
        return
    if name == "--version":
        distribution = next(iter(importlib.metadata.distributions(name="tecajax")), None)
        print("tecajax", distribution.version if distribution else "(not installed)")
        return
    enable_compilation_cache()
    warnings.filterwarnings("ignore", module="PIL")  # Unreadable images are reported separately.
    try:
        check_choice("command", name, COMMANDS)
        parse_command(COMMANDS[name], flags).run_command()
    except InputError as error:
        if is_from_user_code(error):
            raise
        _exit_with_error(str(error), 2)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if jax.distributed.is_initialized() and "gloo" in str(error).lower():
            _exit_with_error("Another host stopped: see its message, then restart every host.", 1)
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _exit_with_error(_OUT_OF_MEMORY.format("device", summarize_error(error)), 2)
    except MemoryError as error:
        _exit_with_error(_OUT_OF_MEMORY.format("host", summarize_error(error)), 2)
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        sys.stdout = None
    except OSError as error:
        if is_from_user_code(error):
            raise
        _exit_with_error(f"{error}: check the path, its permissions and the free disk space.", 1)
    except KeyboardInterrupt:
        _exit_with_error("Interrupted: run the same command with the same --output to resume.", 130)


def _exit_with_error(message: str, exit_code: int) -> None:
    print(f"tecajax: {message.splitlines()[0]}", file=sys.stderr, flush=True)
    exit_if_distributed(exit_code)
    sys.exit(exit_code)
