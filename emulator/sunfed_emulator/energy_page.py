"""The page of an energy-only run, a sizing or a comparison is the report's page, with sections of its own."""

from sunfed_coordinator.report.page import write_sections as write_page
from sunfed_coordinator.report.sheets import Section

__all__ = ["Section", "write_page"]
