"""Entry point for `python -m cfci_app`, equivalent to `cfci-viewer`."""

from cfci_app.main import main

if __name__ == "__main__":
    main()
