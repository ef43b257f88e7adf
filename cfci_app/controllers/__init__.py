"""Controllers: the only code that modifies the model or submits jobs. They do not import widgets."""
