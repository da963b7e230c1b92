"""The half that acts: it carries out each plan on its own threads, beside the model."""
