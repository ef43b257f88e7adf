"""Entry point for `python -m cfci_core`, which runs `cfci`. torchrun needs a module to launch."""

from cfci_core.cli.main import main

if __name__ == "__main__":
    main()
