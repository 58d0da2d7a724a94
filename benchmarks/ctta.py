"""The continual test-time adaptation benchmark; the same as `tecajax ctta`."""

from tecajax.cli.launch import launch

if __name__ == "__main__":
    launch("ctta")
