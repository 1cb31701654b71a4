"""Banks of labelled features, checked and indexed, and their class statistics."""
