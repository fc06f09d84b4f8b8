"""Using a trained model: generating, scoring, filling blanks, inspecting and exporting."""
