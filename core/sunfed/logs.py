"""The services' log."""

import logging


def log_to_stderr() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    for package in ("sunfed", "sunfed_agent", "sunfed_coordinator"):
        logging.getLogger(package).setLevel(logging.INFO)
