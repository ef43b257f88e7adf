"""Observable application state. Each field has a change signal, and only controllers assign to fields."""
