"""The benchmark with temporally correlated labels; the same as `tecajax ptta`."""

from tecajax.cli.launch import launch

if __name__ == "__main__":
    launch("ptta")
