"""The TTTFlow paper's benchmark; the same as `tecajax tttflow`."""

from tecajax.cli.launch import launch

if __name__ == "__main__":
    launch("tttflow")
