"""Each task builds its examples once, for all models, and then measures one model at a time."""
