"""`python -m dlnb` is the `dlnb` command."""

from dlnb.app.command import main

if __name__ == "__main__":
    main()
