"""A model of Volcano's scheduler, which `plan`, `doctor` and the stand-in scheduler share."""
