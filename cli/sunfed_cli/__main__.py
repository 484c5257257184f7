"""`python -m sunfed_cli` is the `sunfed` command."""

from sunfed_cli.main import main

main()
