"""The domain generalisation benchmark; the same as `tecajax domainbed`."""

from tecajax.cli.launch import launch

if __name__ == "__main__":
    launch("domainbed")
