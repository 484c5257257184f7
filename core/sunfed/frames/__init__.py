"""A camera station's frames: judged, grouped into events, counted, and chosen for labelling. No torch here."""
