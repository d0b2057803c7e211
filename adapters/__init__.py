"""One module or folder per framework: they find and name arrays and hold no formulas."""
