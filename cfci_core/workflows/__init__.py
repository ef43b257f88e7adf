"""End-to-end workflows: batch segmentation, follow-up, evaluation, training and ablation."""
