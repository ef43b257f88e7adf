"""The PDF report and the comparison figure."""
