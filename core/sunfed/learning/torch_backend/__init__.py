"""Building, training and exporting models in torch."""
