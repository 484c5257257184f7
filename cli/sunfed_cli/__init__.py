"""The sunfed command."""
