"""The desktop application. The GUI process never imports torch: a worker process holds the models."""
