"""Methods by seeds by swept settings: many runs on the same weather and data, and what they show together."""
