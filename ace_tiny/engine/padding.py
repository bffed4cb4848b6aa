from ace_tiny.models.layers import padded as padded  # TEMPORARY
